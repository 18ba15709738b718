"""This machine's proof that it created a TPU: a random token, which the TPU carries as a label."""

import fcntl
import secrets
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from podling_host.base import atomic
from podling_host.base.errors import CommandError
from podling_host.launcher.records import state_folder

LABEL = "podling-owner"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


class OwnerToken:
    def __init__(self, project: str, zone: str, name: str) -> None:
        folder = state_folder("tpus").absolute() / urllib.parse.quote(project, "")
        self._path = folder / f"{zone}.{name}"
        self.startup_script, self._note = Path(f"{self._path}.sh"), Path(f"{self._path}.note")
        self._lock: IO[str] | None = None
        earlier = _read(self._path)
        # An earlier run's token is taken over, and with it the TPU that that run left.
        self.token = earlier if earlier.isascii() and earlier.isalnum() else secrets.token_hex(16)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def is_written(self) -> bool:
        return _read(self._path) == self.token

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

    def _write(self, path: Path, text: str) -> None:
        try:
            with atomic.write(path) as file:
                file.write(text.encode())
        except OSError as error:
            raise self._unwritable(error) from None

    def write(self, startup_script: str) -> None:
        """Before the TPU is asked for."""
        self._write(self._path, self.token)
        self._write(self.startup_script, startup_script)
        self.write_note("")

    def write_note(self, text: str) -> None:
        self._write(self._note, text)

    def note(self, labels: Mapping[str, str]) -> str:
        """When the TPU with these labels deletes itself, if this machine has arranged that."""
        return _read(self._note) if labels.get(LABEL) == self.token else ""

    def erase(self) -> None:
        """So that a later TPU of this name gets a token that no earlier job knows."""
        for path in (self._path, self.startup_script, self._note):
            path.unlink(missing_ok=True)

    def _unwritable(self, error: OSError) -> CommandError:
        return CommandError(
            f"Podling notes the TPUs that it creates in {self._path}, but cannot write there: "
            f"{error.strerror}. Set XDG_STATE_HOME to a folder that it can write to."
        )
