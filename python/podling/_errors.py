"""The error that the `podling` command shows without a traceback."""


class CommandError(RuntimeError):
    """Its text says what went wrong and what to do."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status
