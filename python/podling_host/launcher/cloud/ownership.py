"""This machine's proof that it created a TPU: a random token, which the TPU carries as a label."""

import fcntl
import secrets
import urllib.parse
from typing import IO, Any

from podling_host.base.errors import CommandError
from podling_host.launcher.records import state_folder
from podling_host.storage import urls

LABEL = "podling-owner"


class OwnerToken:
    def __init__(self, project: str, zone: str, name: str) -> None:
        folder = state_folder("tpus").absolute() / urllib.parse.quote(project, "")
        self._path = folder / f"{zone}.{name}"
        self._lock: IO[str] | None = None
        earlier = self._read()
        # An earlier run's token is taken over, and with it the TPU that that run left.
        self.token = earlier if earlier.isascii() and earlier.isalnum() else secrets.token_hex(16)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def _read(self) -> str:
        try:
            return self._path.read_text(errors="replace").strip()
        except OSError:
            return ""

    def is_written(self) -> bool:
        return self._read() == self.token

    def lock(self) -> bool:
        """Until `unlock` or this process's end. False if another run holds it."""
        if self._lock:
            return True
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = open(f"{self._path}.lock", "a")  # noqa: SIM115
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        self._lock = file
        return True

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()
            self._lock = None

    def write(self) -> None:
        try:
            with urls.atomic_write(self._path) as file:
                file.write(self.token.encode())
        except OSError as error:
            raise self._unwritable(error) from None

    def erase(self) -> None:
        """So that a later TPU of this name gets a token that no earlier job knows."""
        self._path.unlink(missing_ok=True)

    def _unwritable(self, error: OSError) -> CommandError:
        return CommandError(
            f"Podling notes the TPUs that it creates in {self._path}, but cannot write there: "
            f"{error.strerror}. Set XDG_STATE_HOME to a folder that it can write to."
        )
