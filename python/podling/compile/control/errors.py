"""Why a function cannot be the body of a loop or a branch."""

# The engine's errors begin so too. The dispatcher passes on only their words.
_UNTRACEABLE = "the body of a loop or branch cannot be traced"
SCAN_EACH_RUN = "Scan each run of equal layers on its own."


class CannotStack(ValueError):
    pass


class CarryChanged(ValueError):
    def __init__(self, message: str, only_dtypes: bool = False) -> None:
        super().__init__(message)
        self.only_dtypes = only_dtypes


def untraceable(reason: str) -> RuntimeError:
    return RuntimeError(f"{_UNTRACEABLE}: {reason}.")


def is_untraceable(error: Exception) -> bool:
    return _UNTRACEABLE in str(error)
