"""Runs the `podling` command as a user would, with a home of its own."""

import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

from support.jobs import environment

PATIENCE = 300


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def lines_of(output):
    """(host, rank, text) for each line of a job."""
    return re.findall(r"^\d\d:\d\d:\d\d (\S+) +rank (\S+) \| (.*)$", output, re.MULTILINE)


def texts_of(output):
    return sorted(text for _, _, text in lines_of(output))


class Launcher:
    def __init__(self, home, prefix=()):
        self.home, self._prefix = home, prefix
        self.variables = {"HOME": home, "XDG_STATE_HOME": home / "state"}

    def start(self, *arguments):
        command = [*self._prefix, sys.executable, "-m", "podling_cli", *map(str, arguments)]
        return subprocess.Popen(
            command,
            env=environment(**self.variables),
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        try:
            out, err = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def __call__(self, *arguments):
        return self.finish(self.start(*arguments))

    def logs(self):
        files = sorted((self.home / "state").glob("podling/jobs/*/*.log"))
        return "".join(file.read_text() for file in files)

    def await_lines(self, text, count):
        until(lambda: self.logs().count(f"| {text}") >= count)

    def processes(self, host=""):
        """Of this launcher's jobs."""
        jobs = [path.name for path in (self.home / "state").glob("podling/jobs/*")]
        marks = tuple(f"PODLING_JOB={job}/{host}".encode() for job in jobs)
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if any(
                    it.startswith(marks) for it in (folder / "environ").read_bytes().split(b"\0")
                ):
                    found.append(int(folder.name))
        return found
