"""The files that variables ask of Podling and XLA. They alone leave a dry run's sandbox."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from podling.dry_run.journal import Event, Journal
from podling_host.base.environment import variable

_FILES = ("PT_XLA_DEBUG_FILE", "XLA_METRICS_FILE", "XLA_SAVE_TENSORS_FILE")
_STREAM = re.compile(r"/dev/(?!shm/)|/proc/")
_DUMPS = re.compile(r"(?<=--xla_dump_to=)[^\s'\"]{2,}")  # "-" is standard output


def divert(journal: Journal) -> None:
    """In the script's process, which may have set the variables itself."""

    def stand_in(folder: str, appends: bool) -> str:
        if Path(folder).is_relative_to(journal.folder):
            return folder
        made = tempfile.mkdtemp(dir=journal.folder)
        journal.add("output", source=made, folder=os.path.abspath(folder), appends=appends)
        return made

    for name in _FILES:
        if (path := variable(name)) and not _STREAM.match(path):
            folder, file = os.path.split(path)
            os.environ[name] = os.path.join(stand_in(folder, appends=True), file)
    if flags := variable("XLA_FLAGS"):
        os.environ["XLA_FLAGS"] = _DUMPS.sub(lambda it: stand_in(it[0], appends=False), flags)


def deliver(events: list[Event]) -> list[str]:
    """Outside the sandbox, once it has ended. Returns a note for each output that failed."""
    notes = []
    for output in (it for it in events if it["kind"] == "output"):
        folder, appends = Path(output["folder"]), output["appends"]
        try:
            for source in filter(Path.is_file, Path(output["source"]).iterdir()):
                folder.mkdir(parents=True, exist_ok=True)
                path = folder / source.name
                with source.open("rb") as made, path.open("ab" if appends else "wb") as file:
                    shutil.copyfileobj(made, file)
        except OSError as error:
            notes.append(f"Could not write {error.filename or folder}: {error.strerror}.")
    return notes
