"""Runs the checks in order, in processes that may crash or hang."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from podling_cli.doctor import remedies
from podling_cli.doctor.findings import Finding
from podling_host.base.environment import variable

_MOST_OUTPUT = 1 << 16
_WITHOUT_RUNTIME = ("installation", "variables", "plugins", "chips", "hosts")
_BASIC = (*_WITHOUT_RUNTIME, "devices", "computation")  # which all others need


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _MOST_OUTPUT, 0))
        return file.read().decode(errors="replace")


@contextlib.contextmanager
def _started(
    command: list[str], log: Path, variables: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as output:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | variables,
            start_new_session=True,
        )
    try:
        yield child
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # its replicas too
        with contextlib.suppress(subprocess.TimeoutExpired):  # one stuck in a driver may not die
            child.wait(10)


def _probe(
    checks: Sequence[str], variables: dict[str, str], seconds: int
) -> Generator[Finding, None, None]:
    """Each check has so many seconds, and so has the runtime to stop."""
    with tempfile.TemporaryDirectory() as folder:
        notes, log = Path(folder, "notes"), Path(folder, "log")
        notes.touch()
        command = [sys.executable, str(Path(__file__).with_name("probe.py")), str(notes), *checks]
        with _started(command, log, variables) as child:
            has_failed = False
            for done, check in enumerate([*checks, "shutdown"]):
                if has_failed and check not in _WITHOUT_RUNTIME:
                    return
                deadline = time.monotonic() + seconds
                while True:
                    status, lines = child.poll(), notes.read_text().split("\n")[:-1]
                    if len(lines) > done or status is not None or time.monotonic() > deadline:
                        break
                    time.sleep(0.05)
                note = json.loads(lines[done]) if len(lines) > done else {}
                if "findings" in note:
                    findings = [Finding(**fields) for fields in note["findings"]]
                    has_failed |= any(it.status == "failed" for it in findings)
                    yield from findings
                    continue
                if note:
                    yield remedies.raised(check, **note)
                elif status is None:
                    yield remedies.hung(check, seconds, _tail(log))
                elif status or done < len(checks):
                    yield remedies.ended(check, status, _tail(log))
                return


def _examine(
    rounds: list[list[str]], variables: dict[str, str], seconds: int
) -> Generator[Finding, None, None]:
    found: dict[str, Finding] = {}
    reason = None
    for checks in rounds:
        while checks and reason is None:  # after a failure, a new process takes the rest
            with contextlib.closing(_probe(checks, variables, seconds)) as findings:
                for finding in findings:
                    found[finding.check] = finding
                    if finding.status == "failed" and finding.check in (*_BASIC, "shutdown"):
                        reason = reason or f"It needs `{finding.check}` to pass."
                    elif (finding.check, finding.status) == ("sharding", "skipped"):
                        reason = finding.detail
                    yield finding
            checks = [it for it in checks if it not in (*found, *_WITHOUT_RUNTIME)]
        yield from (Finding(it, "skipped", str(reason)) for it in checks)


def examine(full: bool, seconds: int) -> Generator[Finding, None, None]:
    rounds = [list(_BASIC)]
    if full:
        # The cache is read by a later process, and replicas need the chips for themselves.
        rounds[0] += ["training", "kernels", "int64", "float64", "linalg"]
        rounds += [["cache", "sharding"], ["collectives", "unequal"]]
    variables = {}
    if full and not (variable("PODLING_SIMULATE") or variable("CPU_NUM_DEVICES")):
        variables["CPU_NUM_DEVICES"] = "2"
    with tempfile.TemporaryDirectory() as cache:  # so that each program is really compiled
        yield from _examine(rounds, variables | {"XLA_PERSISTENT_CACHE_PATH": cache}, seconds)
