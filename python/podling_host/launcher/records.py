"""What this machine remembers of each job, for `podling logs` and `podling stop`."""

import fcntl
import json
import os
import pickle
import secrets
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from podling_host.base import atomic
from podling_host.base.environment import variable
from podling_host.base.errors import CommandError
from podling_host.launcher.cluster import Cluster, Host, say


def state_folder(name: str) -> Path:
    return Path(variable("XDG_STATE_HOME") or Path.home() / ".local/state", "podling", name)


@dataclass
class Record:
    """A private folder. It holds no value of --env."""

    folder: Path
    _lock: IO[bytes] | None = None

    @staticmethod
    def create(cluster: Cluster, log_dir: Path | None, is_detached: bool) -> "Record":
        record = Record(
            state_folder("jobs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        )
        logs = (log_dir or record.folder).absolute()
        try:
            record.folder.mkdir(0o700, parents=True)
            logs.mkdir(0o700, parents=True, exist_ok=True)
            record.update(cluster, logs=str(logs), is_detached=is_detached, hosts=[], status=None)
        except OSError as error:
            raise CommandError(
                f"cannot keep the job's logs: {error}. Set XDG_STATE_HOME and --log-dir to folders "
                "that you can write to."
            ) from None
        return record

    @property
    def name(self) -> str:
        return self.folder.name

    def mark(self, host: int) -> str:
        """By which that host's processes are known."""
        return f"{self.name}/{host}"

    def __getitem__(self, key: str) -> Any:
        return json.loads((self.folder / "job.json").read_text()).get(key)

    def _write(self, name: str, data: bytes) -> None:
        with atomic.write(self.folder / name) as file:
            file.write(data)

    def update(self, cluster: Cluster | None = None, **facts: Any) -> None:
        path = self.folder / "job.json"
        known = json.loads(path.read_text()) if path.exists() else {"version": 1}
        if cluster:
            self._write("cluster.pickle", pickle.dumps(cluster))
            known["cluster"] = str(cluster)
        self._write(path.name, json.dumps(known | facts, indent=1, default=asdict).encode())

    def hosts(self) -> list[Host]:
        return [Host(it["name"], it["shell"] and tuple(it["shell"])) for it in self["hosts"]]

    def release(self) -> bool:
        """Whether the hosts no longer exist."""
        try:
            cluster: Cluster = pickle.loads((self.folder / "cluster.pickle").read_bytes())
        except (ImportError, AttributeError):
            say(
                f"another release of Podling started this job, so {self['cluster']} is left as it "
                "is. To delete a TPU that it created: podling run --tpu NAME --delete-after -- true"
            )
            return False
        return cluster.release()

    def supervise(self) -> None:
        """Say that this process runs the job, until it ends or calls `finish`."""
        self._lock = (self.folder / "lock").open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.update(supervisor=os.getpid())

    def finish(self, status: int) -> None:
        self.update(status=status)
        if self._lock:
            self._lock.close()

    def supervisor(self) -> int | None:
        with (self.folder / "lock").open("ab") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return None
                except BlockingIOError:
                    if pid := self["supervisor"]:
                        return int(pid)
                time.sleep(0.01)  # it has the lock, and is about to give its pid

    def may_be_running(self) -> bool:
        return self["status"] is None and bool(self["is_detached"] or self.supervisor())


def find(name: str | None, running: bool = False) -> Record:
    """By its name or a part of it. With none, the latest, or the only one that is `running`."""
    paths = sorted(state_folder("jobs").glob("*/job.json"), key=lambda path: path.parent.name)
    records = [Record(path.parent) for path in paths]
    if name:
        found = [it for it in records if name in it.name]
    else:
        live = [it for it in records if it.may_be_running() and not it["is_out_of_reach"]]
        found = live if running else records[-1:]
        # One whose launcher was killed may have left a TPU to delete.
        found = found or [it for it in records[-1:] if it["status"] is None]
    if len(found) == 1:
        return found[0]
    if not found and not name:
        raise CommandError(
            f"no job {'is running' if running else 'was started'} from this machine."
        )
    listed = "".join(f"\n  {it.name}  {it['cluster']}" for it in (found or records)[-10:])
    problem = "name one of these jobs:" if found else f"there is no job {name!r}. The latest:"
    raise CommandError(problem + (listed or " none"))
