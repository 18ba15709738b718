"""Runs gcloud, and turns its failures into errors that say what to do."""

import contextlib
import enum
import json
import math
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from podling_host.base.errors import CommandError
from podling_host.cluster import tpu_host
from podling_host.storage import gcs

Scope = Literal["zone", "region", "global"]


class ErrorKind(enum.Enum):
    """Each has a pattern for gcloud's message, and a remedy. The first that matches counts.

    A request that is refused at once prints its status by name. An operation of the Cloud TPU API
    that fails later prints JSON, with only the number of a google.rpc.Code.
    """

    # Before LOGIN, because gcloud blames the login when it cannot reach the token server.
    TRANSIENT = (
        r"UNAVAILABLE|INTERNAL|DEADLINE_EXCEEDED|ABORTED|[Ii]nternal error|ConnectionError"
        r'|HTTPSConnectionPool|no answer within|"code": (4|10|13|14)\b',
        "Check this machine's network, and try again.",
    )
    LOGIN = (
        r'active account selected|gcloud auth login|Reauthentication|UNAUTHENTICATED|"code": 16\b',
        "Log in with `gcloud auth login`.",
    )
    BILLING = (
        r"BILLING_DISABLED|requires billing to be enabled",
        "Link a billing account to the project {project}.",
    )
    DISABLED = (
        r"SERVICE_DISABLED|has not been used in project|not enabled on project",
        "Run `gcloud services enable tpu.googleapis.com compute.googleapis.com "
        "--project={project}`.",
    )
    OUTDATED = (
        r"unrecognized arguments|Invalid choice|do not currently have this command group",
        "Run `gcloud components update`, and for an alpha command "
        "`gcloud components install alpha`.",
    )
    ADDRESSES = (
        r"IN_USE_ADDRESSES",
        "Each host takes an external address. Add --internal-ips, or ask for more of that quota.",
    )
    QUOTA = (
        r"Quota .*exceeded|QUOTA_EXCEEDED|RESOURCE_EXHAUSTED(?!.*capacity)|reached \w+ limit",
        "Delete TPUs that you no longer need, or ask for more quota under IAM & Admin > Quotas in "
        "the console. It is granted for each TPU generation and zone, and apart for --spot.",
    )
    CAPACITY = (
        r"no more capacity|Insufficient \w* ?capacity|ZONE_RESOURCE_POOL_EXHAUSTED"
        r'|does not have enough resources|"code": 8\b',
        "{zone} has no such TPU free now. Add --queued to wait for one, or try a smaller type or "
        "another --zone.",
    )
    PERMISSION = (
        r"PERMISSION_DENIED|Required '\S+' permission|'projects/[^/']+' was not found"
        r'|does not have access to service account|"code": 7\b',
        "Check the project ({project}) and the zone ({zone}), and that your account has the roles "
        "TPU Admin, Service Account User and Compute Instance Admin (v1) there.",
    )
    MISSING = (r"NOT_FOUND|was not found", "Check the name, --zone and --project.")
    INVALID = (
        r'INVALID_ARGUMENT|"code": 3\b',
        "`gcloud compute tpus tpu-vm accelerator-types list --zone={zone}` and "
        "`gcloud compute tpus tpu-vm versions list --zone={zone}` show what that zone offers.",
    )
    SSH = (
        r"exited with return code \[255\]|Could not SSH|ssh: connect to host",
        "The network's firewall must let this machine reach port 22. If the key has a passphrase, "
        "run `ssh-add ~/.ssh/google_compute_engine` first.",
    )
    OTHER = ("", "")

    @property
    def needs_user(self) -> bool:
        """Whether trying again cannot help."""
        return self.name in ("LOGIN", "BILLING", "DISABLED", "OUTDATED", "PERMISSION")


def _kind(said: str) -> ErrorKind:
    return next(kind for kind in ErrorKind if re.search(kind.value[0], said))


class GcloudError(CommandError):
    def __init__(self, arguments: list[str], said: str, remedy: str) -> None:
        self.kind = _kind(said)
        last = "".join(f"\n  {line}" for line in said.strip().splitlines()[-12:])
        self.said, self.summary = said, f"`{shlex.join(arguments)}` failed:{last}"
        super().__init__(f"{self.summary}\n{remedy}".rstrip())


class OutOfTimeError(CommandError):
    def __init__(self) -> None:
        super().__init__("--max-hours ran out while waiting for the TPU.", status=124)


def _run(arguments: list[str], seconds: float) -> tuple[int, str, str]:
    # Left to itself, gcloud looks for a metadata server on any machine.
    unless_on_google = {} if gcs.on_google_vm() else {"CLOUDSDK_CORE_CHECK_GCE_METADATA": "false"}
    try:
        # In a session of its own nothing can prompt, and its ssh children can be ended with it.
        process = subprocess.Popen(
            [*arguments, "--quiet"],
            env=unless_on_google | dict(os.environ),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except FileNotFoundError:
        raise CommandError(
            "--tpu needs `gcloud`, which is not on PATH. Install the Google Cloud CLI "
            "(https://cloud.google.com/sdk/docs/install), then run `gcloud init`."
        ) from None
    with process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return 1, "", f"no answer within {seconds:.0f} seconds"
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return process.returncode, output, errors


@dataclass(frozen=True)
class Gcloud:
    project: str
    zone: str
    # On the wall clock, which goes on while a laptop sleeps, as the bill does.
    deadline: float = math.inf
    retry_seconds: float = 10  # for which a failed read is tried again

    @property
    def expired(self) -> bool:
        return time.time() >= self.deadline

    @property
    def region(self) -> str:
        return self.zone.rpartition("-")[0]

    def command(self, *words: str, scope: Scope = "zone", alpha: bool = False) -> list[str]:
        place = {"zone": [f"--zone={self.zone}"], "region": [f"--region={self.region}"]}
        start = ["gcloud", "alpha", "compute"] if alpha else ["gcloud", "compute"]
        return [*start, *words, *place.get(scope, []), f"--project={self.project}"]

    def remedy(self, said: str) -> str:
        return _kind(said).value[1].format_map({"project": self.project, "zone": self.zone})

    def run(self, command: list[str], seconds: float = 120) -> str:
        if self.expired:
            raise OutOfTimeError
        status, output, errors = _run(command, min(seconds, self.deadline - time.time()))
        if status and self.expired:
            raise OutOfTimeError
        if status:
            raise GcloudError(command, errors, self.remedy(errors))
        return output

    def read(self, *words: str, scope: Scope = "zone") -> Any:
        """A resource as JSON, or None if there is none of that name."""
        for _ in self.tries(self.retry_seconds):
            try:
                return self.json(self.command(*words, scope=scope))
            except GcloudError as error:
                if error.kind is ErrorKind.MISSING:
                    return None
                if error.kind is not ErrorKind.TRANSIENT:
                    raise
                failure = error
        raise failure

    def json(self, command: list[str]) -> Any:
        output = self.run([*command, "--format=json"])
        try:
            return json.loads(output)
        except ValueError:
            raise CommandError(
                f"`{shlex.join(command)} --format=json` should print JSON, but printed "
                f"{output[:200]!r}. Check that `gcloud` on PATH is Google's, and update it."
            ) from None

    def tries(self, seconds: float) -> Iterator[None]:
        """Yields at once, and then after ever longer pauses for that long."""
        end, pause = time.time() + seconds, 1.0
        yield
        while (left := end - time.time()) > 0:
            time.sleep(max(0, min(pause, left, self.deadline - time.time())))
            if self.expired:
                raise OutOfTimeError
            # Short waits are looked at often, and hours of waiting once a minute.
            pause = min(pause * 2, 60 if seconds > 3600 else 10)
            yield


def configured(project: str | None, zone: str | None, deadline: float = math.inf) -> Gcloud:
    """What is not given comes from gcloud's configuration, or from the TPU that this host is of."""
    if not (project and zone):
        settings = Gcloud("", "").json(["gcloud", "config", "list"])
        project = project or settings.get("core", {}).get("project")
        zone = zone or settings.get("compute", {}).get("zone") or tpu_host.metadata().get("ZONE")
    if not project:
        raise CommandError(
            "gcloud has no default project. Give --project, or run `gcloud config set project ID`."
        )
    if not zone:
        raise CommandError(
            "gcloud has no default zone. Give the TPU's --zone, or run "
            "`gcloud config set compute/zone ZONE`."
        )
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+){2,}", zone):
        raise CommandError(f"--zone is {zone!r}, but must be a zone such as us-central1-a.")
    return Gcloud(project, zone, deadline)
