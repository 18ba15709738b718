"""What `podling fit` and the script's process tell each other, through a folder."""

import contextlib
import json
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NoReturn

Event = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    target: str
    estimate: bool = False  # with the CPU's compiler, even if the target's is there
    placeholder: float = math.nan
    whole: bool = False  # libtpu makes the code of large programs too
    keeps_hlo: bool = False
    probes: bool = False  # it ends once the sizes of the model and its batch are known


class Journal:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.settings = Settings(**json.loads((self.folder / "settings.json").read_text()))
        self._events = self.folder / "events"
        self._position = 0

    @classmethod
    def create(cls, folder: Path, settings: Settings) -> "Journal":
        (folder / "settings.json").write_text(json.dumps(asdict(settings)))
        (folder / "events").touch()
        return cls(folder)

    def hlo_path(self, program: int) -> Path:
        return self.folder / f"program-{program}.hlo"

    def add(self, kind: str, **facts: Any) -> None:
        """One write for each line, since several threads and processes add them."""
        with self._events.open("ab", buffering=0) as file:
            file.write(json.dumps({"kind": kind, **facts}).encode() + b"\n")

    def news(self) -> list[Event]:
        """The events that are complete and that no earlier call gave."""
        with self._events.open("rb") as file:
            file.seek(self._position)
            lines = file.read().split(b"\n")[:-1]
        self._position += sum(len(line) + 1 for line in lines)
        return [json.loads(line) for line in lines]

    def end(self, reason: str, detail: str = "") -> NoReturn:
        self.add("end", reason=reason, detail=detail)
        self.wait_to_be_killed()

    def wait_to_be_killed(self) -> NoReturn:
        """Leaving would run the script's `finally` blocks, or a shell script's next line."""
        while True:
            with contextlib.suppress(BaseException):
                time.sleep(60)
