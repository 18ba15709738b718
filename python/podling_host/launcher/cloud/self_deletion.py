"""Has a TPU's own hosts delete it, so that the bill ends even if the launcher is gone."""

import dataclasses
import json
import math
import re
import shlex
import subprocess
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

from podling_host.base.errors import CommandError
from podling_host.launcher import link, running
from podling_host.launcher.cloud import deletion_timer
from podling_host.launcher.cloud.gcloud import Gcloud
from podling_host.launcher.cloud.machines import Machines, utc
from podling_host.launcher.cloud.ownership import LABEL
from podling_host.launcher.cluster import Host

# After --max-hours: for the job to save, and for clocks that differ.
MARGIN = running.GRACE + 120
# With neither a job nor a launcher. The first is for a host that has just booted.
_FIRST_IDLE_SECONDS = 30 * 60
_IDLE_SECONDS = 10 * 60
_SECONDS_TO_TRY = 60
_ROLES = {"tpu": "roles/tpu.admin", "compute": "roles/compute.instanceAdmin.v1"}


@dataclass(frozen=True)
class Plan:
    gcloud: Gcloud
    kind: type[Machines]
    name: str
    owner: str
    deadline: float  # of the job
    when_idle: bool

    def __bool__(self) -> bool:
        return self.when_idle or self.deadline < math.inf

    def __str__(self) -> str:
        times = [f"at {utc(self.deadline + MARGIN)}"] if self.deadline < math.inf else []
        if self.when_idle:
            times.append(f"after {_IDLE_SECONDS // 60} minutes with neither job nor launcher")
        return f"It deletes itself {', or '.join(times)}." if times else ""

    def _command(self, action: str) -> str:
        plan = {
            **self.kind.api_paths(self.gcloud),
            "name": self.name,
            "label": f"{LABEL}={self.owner}",
            "deadline": self.deadline + MARGIN if self.deadline < math.inf else None,
            "idle": _IDLE_SECONDS if self.when_idle else None,
            "first_idle": _FIRST_IDLE_SECONDS,
            # An agent lives while its launcher answers, and its fork while a job runs.
            "agent": re.sub(r"\W", r"[\g<0>]", link.python_command(Host("", None))[-1]),
        }
        source = Path(deletion_timer.__file__).read_text()
        return shlex.join(["python3", "-I", "-c", source, action, json.dumps(plan)])

    def startup_script(self) -> str:
        """It covers a TPU that no launcher ever reaches, and one that reboots."""
        return f"#!/bin/sh\nexec {self._command('boot')}\n"

    def _ask(self, host: Host, action: str) -> str | None:
        """Why it failed, if it did."""
        assert host.shell
        command = [*host.shell, f"sudo -n -H {self._command(action)}"]
        for _ in self.gcloud.tries(_SECONDS_TO_TRY):
            try:
                done = subprocess.run(command, input=b"", capture_output=True, timeout=120)
            except subprocess.TimeoutExpired:
                problem = "it does not answer"
                continue
            if not done.returncode:
                return None
            problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            if done.returncode == deletion_timer.REFUSED:
                break
        return f"{host.name} cannot delete the TPU: {problem.rstrip('.')}."

    def set(self, hosts: list[Host]) -> None:
        """In place of any earlier plan. Only the first host judges whether the job has ended."""
        plans = [self] + [dataclasses.replace(self, when_idle=False)] * (len(hosts) - 1)
        with ThreadPool(min(len(hosts), 32)) as pool:
            problems = pool.starmap(Plan._ask, zip(plans, hosts, ["set"] * len(hosts), strict=True))
        if problem := next(filter(None, problems), None):
            raise CommandError(f"{problem} Podling needs sudo on the hosts for this.")

    def check(self, host: Host) -> None:
        if problem := self._ask(host, "check"):
            role = _ROLES[self.kind.api_paths(self.gcloud)["api"]]
            raise CommandError(
                f"{problem} It needs to reach Google's APIs, and a role with that permission:\n  "
                f"gcloud projects add-iam-policy-binding {shlex.quote(self.gcloud.project)} "
                f"--role={role} --member=serviceAccount:{_account(problem)}"
            )


def _account(problem: str) -> str:
    named = re.search(r"service account (\S+@\S+)", problem)
    return named[1] if named else "ACCOUNT"
