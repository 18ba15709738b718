"""What Podling can create: for each kind, the checks before it and the commands that make it."""

import contextlib
import hashlib
import math
import re
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from podling_host.base.errors import CommandError
from podling_host.cluster.tpu_types import TpuType
from podling_host.launcher.cloud.gcloud import Gcloud, GcloudError
from podling_host.launcher.cloud.machines import (
    GROUPS,
    Group,
    Instances,
    Machines,
    QueuedSlice,
    Slice,
)
from podling_host.launcher.cloud.ownership import LABEL, OwnerToken
from podling_host.launcher.cloud.self_deletion import MARGIN
from podling_host.launcher.cluster import say
from podling_host.storage import gcs

ORDER_LABEL = "podling-order"
FLEX_START_SECONDS = 7 * 86400
_CAPACITY_SECONDS = 12 * 3600
_LONGEST_LIMIT = 120 * 86400
# An instance's default scopes would let it neither write to a bucket nor delete itself.
_SCOPES = "--scopes=https://www.googleapis.com/auth/cloud-platform"

# Google's choice for PyTorch on each generation.
_RUNTIME_VERSIONS = {
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_OLDER_RUNTIME_VERSION = "tpu-ubuntu2204-base"
# Each generation that Compute Engine has: its machine series, and its image family.
MACHINES = {
    "v5p": ("ct5p-hightpu", "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"),
    "v6e": ("ct6e-standard", "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"),
    "7x": ("tpu7x-standard", "ubuntu-accel-2404-amd64-tpu-tpu7x"),
}


def _check_addresses(gcloud: Gcloud, hosts: int) -> None:
    region = gcloud.read("regions", "describe", gcloud.region, scope="global") or {}
    for quota in region.get("quotas", ()):
        if quota["metric"] == "IN_USE_ADDRESSES" and quota["limit"] - quota["usage"] < hosts:
            raise CommandError(
                f"The TPU's {hosts} host(s) each take an external address, but the quota "
                f"IN_USE_ADDRESSES leaves {quota['limit'] - quota['usage']:.0f} in "
                f"{gcloud.region}. Add --internal-ips, or ask for more."
            )


def _check_internal_network(gcloud: Gcloud) -> None:
    subnet = gcloud.read("networks", "subnets", "describe", "default", scope="region")
    routers = gcloud.read("routers", "list", f"--regions={gcloud.region}", scope="global") or []
    if not subnet or any(it.get("nats") and it["network"] == subnet["network"] for it in routers):
        return
    if not subnet.get("privateIpGoogleAccess"):
        raise CommandError(
            f"With --internal-ips the hosts could reach neither Google's APIs nor a bucket. Run "
            f"`gcloud compute networks subnets update default --region={gcloud.region} "
            f"--project={gcloud.project} --enable-private-ip-google-access`."
        )
    say(f"{gcloud.region} has no Cloud NAT, so the hosts cannot reach PyPI, which --setup needs.")


def capacity_seconds(gcloud: Gcloud) -> float:
    """For which Podling waits for capacity: until --max-hours runs out, or else half a day."""
    return _CAPACITY_SECONDS if gcloud.deadline == math.inf else gcloud.deadline - time.time()


@dataclass(frozen=True)
class Order(ABC):
    kind: ClassVar[type[Machines]]

    tpu: TpuType
    spot: bool = False
    flex_start: bool = False
    queued: bool = False  # the first creation waits for capacity
    reservation: str | None = None
    internal_ips: bool = False
    runtime_version: str | None = None

    def __str__(self) -> str:
        return f"{'spot ' * self.spot}{'flex-start ' * self.flex_start}{self.tpu.name}"

    def fingerprint(self) -> str:
        """A TPU is reused only for an order that would have made the same."""
        facts = (self.tpu.name, self.spot, self.flex_start, self.reservation, self.internal_ips)
        return hashlib.sha256(repr((*facts, self.runtime_version)).encode()).hexdigest()[:16]

    def run_seconds(self, gcloud: Gcloud) -> int | None:
        """After which the cloud itself deletes it, if it can."""
        if not self.flex_start:
            return None
        # Flex-start demands a limit, of ten minutes at least.
        return round(min(max(gcloud.deadline + MARGIN - time.time(), 600), FLEX_START_SECONDS))

    def check(self, gcloud: Gcloud) -> None:
        """Refuses what would fail only later. An account that may not look is let through."""
        with contextlib.suppress(GcloudError):
            if self.internal_ips:
                _check_internal_network(gcloud)
            else:
                _check_addresses(gcloud, self.tpu.hosts)

    def _labels(self, owner: OwnerToken) -> str:
        return f"{LABEL}={owner.token},{ORDER_LABEL}={self.fingerprint()}"

    def _host_flags(self, gcloud: Gcloud, owner: OwnerToken) -> list[str]:
        script = f"startup-script={owner.startup_script}"
        # `gcloud topic escaping`: a comma would otherwise end the path.
        script = f"^;;^{script}" if "," in script else script
        flags = [_SCOPES, f"--labels={self._labels(owner)}", f"--metadata-from-file={script}"]
        seconds = self.run_seconds(gcloud)
        return [*flags, *([f"--max-run-duration={seconds}s"] if seconds else [])]

    @abstractmethod
    def commands(self, gcloud: Gcloud, name: str, owner: OwnerToken) -> list[list[str]]:
        """Only the last makes anything that bills."""


class NodeOrder(Order):
    kind: ClassVar[type[Machines]] = Slice

    def _flags(self, gcloud: Gcloud, owner: OwnerToken, version_flag: str) -> list[str]:
        usual = _RUNTIME_VERSIONS.get(self.tpu.generation, _OLDER_RUNTIME_VERSION)
        return [
            f"--accelerator-type={self.tpu.accelerator_type}",
            f"{version_flag}={self.runtime_version or usual}",
            *["--spot"] * self.spot,
            *["--internal-ips"] * self.internal_ips,
            *self._host_flags(gcloud, owner),
        ]

    def check(self, gcloud: Gcloud) -> None:
        needs_alpha = self.flex_start or (self.internal_ips and not gcs.on_google_vm())
        if needs_alpha and "alpha" not in gcloud.json(["gcloud", "version"]):
            flag = "--flex-start" if self.flex_start else "--internal-ips"
            raise CommandError(f"{flag} needs alpha commands: `gcloud components install alpha`.")
        super().check(gcloud)

    def commands(self, gcloud: Gcloud, name: str, owner: OwnerToken) -> list[list[str]]:
        flags = self._flags(gcloud, owner, "--version")
        return [gcloud.command("tpus", "tpu-vm", "create", name, *flags)]


class QueuedOrder(NodeOrder):
    kind = QueuedSlice

    def commands(self, gcloud: Gcloud, name: str, owner: OwnerToken) -> list[list[str]]:
        flags = [
            f"--node-id={name}",
            *self._flags(gcloud, owner, "--runtime-version"),
            *["--provisioning-model=flex-start"] * self.flex_start,
            # So that a request which outlives its launcher is not granted days later.
            f"--valid-until-duration={max(round(capacity_seconds(gcloud)), 60)}s",
        ]
        words = ("tpus", "queued-resources", "create", name)
        return [gcloud.command(*words, *flags, alpha=self.flex_start)]


class InstanceOrder(Order):
    kind: ClassVar[type[Machines]] = Instances

    @property
    def _machine_type(self) -> str:
        return f"{MACHINES[self.tpu.generation][0]}-{self.tpu.chips // self.tpu.hosts}t"

    def run_seconds(self, gcloud: Gcloud) -> int | None:
        seconds = gcloud.deadline + MARGIN - time.time()
        if self.flex_start or self.reservation or seconds > _LONGEST_LIMIT:
            return super().run_seconds(gcloud)
        return round(seconds)

    def check(self, gcloud: Gcloud) -> None:
        with contextlib.suppress(GcloudError):
            if gcloud.read("machine-types", "describe", self._machine_type) is None:
                raise CommandError(
                    f"{gcloud.zone} has no {self._machine_type} machines. Choose a --zone from "
                    f"`gcloud compute machine-types list --filter=name={self._machine_type}`."
                )
        super().check(gcloud)

    def _flags(self, gcloud: Gcloud, owner: OwnerToken, action: str = "DELETE") -> list[str]:
        flags = [
            f"--machine-type={self._machine_type}",
            f"--image-family={self.runtime_version or MACHINES[self.tpu.generation][1]}",
            "--image-project=ubuntu-os-accelerator-images",
            "--boot-disk-size=200GB",  # the image's 10 GB cannot hold PyTorch
            "--maintenance-policy=TERMINATE",
            *["--threads-per-core=1"] * (self._machine_type == "ct6e-standard-8t"),
            *["--no-address"] * self.internal_ips,
            *["--provisioning-model=SPOT"] * self.spot,
            *["--provisioning-model=FLEX_START"] * self.flex_start,
        ]
        if self.reservation:
            flags += ["--provisioning-model=RESERVATION_BOUND", "--reservation-affinity=specific"]
            flags += [f"--reservation={self.reservation}"]
        if self.spot or self.reservation or self.run_seconds(gcloud):
            flags += [f"--instance-termination-action={action}"]
        return [*flags, *self._host_flags(gcloud, owner)]

    def commands(self, gcloud: Gcloud, name: str, owner: OwnerToken) -> list[list[str]]:
        flags = self._flags(gcloud, owner)
        if self.flex_start:
            wait = round(min(max(capacity_seconds(gcloud), 90), 7200))  # the API's bounds
            flags.append(f"--request-valid-for-duration={wait}s")
        return [gcloud.command("instances", "create", name, *flags)]


class GroupOrder(InstanceOrder):
    kind = Group

    def run_seconds(self, gcloud: Gcloud) -> int | None:
        """A group's spot instances can only be stopped, and so can have no limit."""
        return None if self.spot else super().run_seconds(gcloud)

    def commands(self, gcloud: Gcloud, name: str, owner: OwnerToken) -> list[list[str]]:
        part = Group.part_name(owner.token)
        template = self._flags(gcloud, owner, "STOP" if self.spot else "DELETE")
        grid = self.tpu.chip_grid[: 2 if self.tpu.generation == "v6e" else 3]
        policy = ["--type=high-throughput", f"--accelerator-topology={'x'.join(map(str, grid))}"]
        region = f"projects/{gcloud.project}/regions/{gcloud.region}"
        group = [
            f"--size={self.tpu.hosts}",
            f"--template={part}",
            f"--workload-policy={region}/resourcePolicies/{part}",
            "--target-size-policy-mode=bulk",
            "--default-action-on-vm-failure=do-nothing",
            f"--description={self._labels(owner)}",
        ]
        policies = ("resource-policies", "create", "workload-policy")
        return [
            gcloud.command("instance-templates", "create", part, *template, scope="global"),
            gcloud.command(*policies, part, *policy, scope="region"),
            gcloud.command(*GROUPS, "create", name, *group),
        ]


def choose(name: str, tpu: TpuType, compute_engine: bool = False, **wishes: Any) -> Order:
    """`wishes` are the other fields of an Order."""
    models = [it for it in ("spot", "flex_start", "reservation") if wishes.get(it)]
    if len(models) > 1:
        raise CommandError("give only one of --spot, --flex-start and --reservation.")
    wishes["queued"] = bool(wishes.get("queued") or "flex_start" in models)
    kind: type[Order] = QueuedOrder if wishes["queued"] else NodeOrder
    if compute_engine or "reservation" in models or tpu.generation == "7x":
        if tpu.generation not in MACHINES:
            flag = "--compute-engine" if compute_engine else "--reservation"
            raise CommandError(f"{flag} is for {', '.join(MACHINES)}, not for a {tpu.name}.")
        # A group adds five characters to its name for each instance's.
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,56}[a-z0-9])?", name):
            raise CommandError(
                f"--tpu is {name!r}, but Compute Engine takes up to 58 lowercase letters, digits "
                f"and hyphens, with a letter first and no hyphen last."
            )
        kind = InstanceOrder if tpu.hosts == 1 else GroupOrder
    elif "flex_start" in models and tpu.generation not in _RUNTIME_VERSIONS:
        raise CommandError(f"--flex-start is for v5e and later, not for a {tpu.name}.")
    return kind(tpu, **wishes)
