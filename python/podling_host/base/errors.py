"""The error that the `podling` command shows without a traceback, and a common remedy."""

REBUILD = "pip install --no-build-isolation --no-deps --force-reinstall PATH_TO_PODLING"


class CommandError(RuntimeError):
    """Its text says what went wrong and what to do."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status
