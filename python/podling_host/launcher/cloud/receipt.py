"""This machine's proof that it created a TPU: a random token, which the TPU carries as a label."""

import fcntl
import os
import secrets
import urllib.parse
from pathlib import Path
from typing import IO, Any

from podling_host.base.environment import variable
from podling_host.base.errors import CommandError

LABEL = "podling-owner"


class Receipt:
    def __init__(self, project: str, zone: str, name: str) -> None:
        state = Path(variable("XDG_STATE_HOME") or Path.home() / ".local" / "state").absolute()
        self._path = state / "podling" / "tpus" / urllib.parse.quote(project, "") / f"{zone}.{name}"
        self._file: IO[str] | None = None
        earlier = self._read()
        # An earlier run's token is taken over, and with it the TPU that that run left.
        self.token = earlier if earlier.isascii() and earlier.isalnum() else secrets.token_hex(16)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_file": None}

    def _read(self) -> str:
        try:
            return self._path.read_text(errors="replace").strip()
        except OSError:
            return ""

    def is_written(self) -> bool:
        return self._read() == self.token

    def hold(self) -> bool:
        """Until `let_go` or this process's end. False if another run holds it."""
        if self._file:
            return True
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = self._path.open("a")
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        self._file = file
        return True

    def let_go(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def write(self) -> None:
        assert self._file
        try:
            self._file.truncate(0)
            os.write(self._file.fileno(), self.token.encode())
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._unwritable(error) from None

    def erase(self) -> None:
        """So that a later TPU of this name gets a token that no earlier job knows."""
        assert self._file
        self._file.truncate(0)

    def _unwritable(self, error: OSError) -> CommandError:
        return CommandError(
            f"Podling notes the TPUs that it creates in {self._path}, but cannot write there: "
            f"{error.strerror}. Set XDG_STATE_HOME to a folder that it can write to."
        )
