"""What a name stands for in Google Cloud, as gcloud described it at one moment."""

import dataclasses
import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from podling_host.base.errors import CommandError
from podling_host.launcher.cloud import logins
from podling_host.launcher.cloud.gcloud import ErrorKind, Gcloud, GcloudError
from podling_host.launcher.cluster import Host

# Each gcloud is a large Python process. A ThreadPool, unlike an executor, does not delay Ctrl-C.
_AT_ONCE = 8
_GROUPS = ("instance-groups", "managed")


class NotFoundError(CommandError):
    pass


class Machines(ABC):
    title: str
    deletion: list[str]
    # Why no command can run there now, and whether that passes by itself.
    obstacle: str | None = None
    changing: bool = False
    # What it costs if it is not running.
    idle_cost: str | None = None

    @abstractmethod
    def addresses(self) -> dict[str, str]:
        """Each host's name and internal address, in worker order."""

    @abstractmethod
    def _shells(self) -> list[tuple[str, ...]]: ...

    def hosts(self) -> list[Host]:
        addresses, shells = self.addresses(), self._shells()
        if len(shells) != len(addresses):
            raise CommandError(
                f"{self.title} has {len(addresses)} hosts, but gcloud reaches {len(shells)}. "
                f"Run `gcloud components update`."
            )
        return [
            Host(name, shell, address)
            for (name, address), shell in zip(addresses.items(), shells, strict=True)
        ]

    def unconnected_hosts(self) -> list[Host]:
        """For --dry-run. Even that of `gcloud ssh` would make a key and register it."""
        return [Host(name, ("ssh", name), address) for name, address in self.addresses().items()]

    def bill(self, cost: str | None = None) -> str:
        cost = cost or self.idle_cost or "still bills"
        return f"{self.title} {cost}. To delete it:\n  {shlex.join(self.deletion)}"


class Slice(Machines):
    """A node of the Cloud TPU API."""

    def __init__(self, gcloud: Gcloud, name: str, node: dict[str, Any]) -> None:
        self._gcloud, self._name, self._node = gcloud, name, node
        self.type: str = node.get("acceleratorType", "")
        self.runtime_version: str = node.get("runtimeVersion", "")
        self.labels: dict[str, str] = node.get("labels", {})
        self.state: str = node.get("state", "STATE_UNSPECIFIED")
        self.spot = bool(node.get("schedulingConfig", {}).get("spot"))
        # Neither state can be left again.
        self.lost = self.state in ("PREEMPTED", "TERMINATED")
        self.title = f"TPU {name} ({self.type})" if self.type else f"TPU {name}"
        self.deletion = gcloud.command("tpus", "tpu-vm", "delete", name)
        if queued := node.get("queuedResource"):
            request = queued.rpartition("/")[2]
            self.deletion = gcloud.command("tpus", "queued-resources", "delete", request, "--force")

        if self.lost:
            self.idle_cost = f"is {self.state} and does not bill, but holds quota"
            remedy = "It cannot start again: delete it, and make another with --create."
        elif self.state == "STOPPED":
            self.idle_cost = "is STOPPED and does not bill"
            start = gcloud.command("tpus", "tpu-vm", "start", name)
            remedy = f"Start it with `{shlex.join(start)}`."
        elif self.state == "DELETING":
            self.idle_cost = "is being deleted"
            remedy = "Make another with --create."
        else:
            self.changing = self.state != "READY"
            remedy = "Try again later."
        if self.state != "READY":
            self.obstacle = f"{self.title} is {self.state}, not READY. {remedy}"

    @classmethod
    def find(cls, gcloud: Gcloud, name: str) -> "Slice | None":
        node = gcloud.read("tpus", "tpu-vm", "describe", name)
        return None if node is None else cls(gcloud, name, node)

    def addresses(self) -> dict[str, str]:
        # A host has one endpoint on each of the node's networks, the primary one first.
        networks = len(self._node.get("networkConfigs", ())) or 1
        endpoints = self._node.get("networkEndpoints", [])[::networks]
        return {f"{self._name}-{i}": it.get("ipAddress", "") for i, it in enumerate(endpoints)}

    def _shells(self) -> list[tuple[str, ...]]:
        return logins.shells(self._gcloud, "tpus", "tpu-vm", "ssh", self._name, "--worker=all")


class Instances(Machines):
    """Compute Engine instances."""

    def __init__(self, gcloud: Gcloud, instances: list[dict[str, Any]]) -> None:
        self._gcloud, self._instances = gcloud, instances
        names = [instance["name"] for instance in instances]
        self.title = f"Instance {', '.join(names)}"
        self.deletion = gcloud.command("instances", "delete", *names)
        states = {instance["name"]: instance["status"] for instance in instances}
        stopped = [name for name in names if states[name] in ("TERMINATED", "STOPPED", "SUSPENDED")]
        if stopped and stopped == names:
            self.idle_cost = "is not running, but its disks still bill"
        if late := stopped or [name for name in names if states[name] != "RUNNING"]:
            name, state = late[0], states[late[0]]
            start = gcloud.command("instances", "resume" if state == "SUSPENDED" else "start", name)
            remedy = f"Start it with `{shlex.join(start)}`." if stopped else "Try again later."
            self.obstacle = f"Instance {name} is {state}, not RUNNING. {remedy}"
            self.changing = not stopped

    @classmethod
    def find(cls, gcloud: Gcloud, name: str) -> "Instances | None":
        instance = gcloud.read("instances", "describe", name)
        return instance and Instances(gcloud, [instance])

    def addresses(self) -> dict[str, str]:
        return {it["name"]: it["networkInterfaces"][0]["networkIP"] for it in self._instances}

    def _shells(self) -> list[tuple[str, ...]]:
        def shell(instance: dict[str, Any]) -> list[tuple[str, ...]]:
            gcloud = dataclasses.replace(self._gcloud, zone=instance["zone"].rpartition("/")[2])
            return logins.shells(gcloud, "ssh", instance["name"])

        # The first goes alone, because it may write the key to the project's metadata.
        first = shell(self._instances[0])
        with ThreadPool(_AT_ONCE) as pool:
            return sum(pool.map(shell, self._instances[1:]), first)


def _worker_order(instance: dict[str, Any]) -> tuple[int, int, str]:
    """A group lists its instances in no order. Shorter names first puts pod-9 before pod-10."""
    items = instance.get("metadata", {}).get("items", ())
    keys = ("agent-worker-number", "worker-id")
    number = next((it.get("value", "") for it in items if it["key"] in keys), "")
    return int(number) if number.isdecimal() else 0, len(instance["name"]), instance["name"]


class Group(Instances):
    """A managed instance group of the zone, or else of its region."""

    def __init__(self, gcloud: Gcloud, name: str, members: list[Any], regional: bool) -> None:
        def describe(member: dict[str, Any]) -> Any:
            if not member.get("instanceStatus"):  # still to be created
                return None
            *_, zone, _, instance = member["instance"].split("/")
            return dataclasses.replace(gcloud, zone=zone).read("instances", "describe", instance)

        with ThreadPool(_AT_ONCE) as pool:
            instances = [instance for instance in pool.map(describe, members) if instance]
        super().__init__(gcloud, sorted(instances, key=_worker_order))
        self.title = f"Instance group {name}"
        self.deletion = gcloud.command(*_GROUPS, "delete", name, regional=regional)
        if not instances:
            self.idle_cost = "has no instances, but bills once it has"
        if not members or len(instances) < len(members):
            listing = gcloud.command(*_GROUPS, "list-instances", name, regional=regional)
            self.changing = bool(members)
            self.obstacle = (
                f"{self.title} has only {len(instances)} of its instances. "
                f"It may be waiting for capacity: see `{shlex.join(listing)}`."
            )

    @classmethod
    def find(cls, gcloud: Gcloud, name: str) -> "Group | None":
        for regional in (False, True):
            members = gcloud.read(*_GROUPS, "list-instances", name, regional=regional)
            if members is not None:
                return cls(gcloud, name, members, regional)
        return None


def find(gcloud: Gcloud, name: str, like: Machines | None) -> Machines:
    """A Cloud TPU slice, else an instance, else an instance group; or the same kind as before."""
    refusal = None
    for kind in (Slice, Instances, Group):
        try:
            if (like is None or type(like) is kind) and (machines := kind.find(gcloud, name)):
                return machines
        except GcloudError as error:
            # A project or a role may cover only one of the two APIs.
            if like or error.kind not in (
                ErrorKind.DISABLED,
                ErrorKind.PERMISSION,
                ErrorKind.INVALID,
            ):
                raise
            refusal = refusal or error
    listing = shlex.join(gcloud.command("tpus", "tpu-vm", "list"))
    raise NotFoundError(
        f"Found no TPU, instance or managed instance group named {name} in {gcloud.zone} of "
        f"project {gcloud.project}. "
        + (str(refusal) if refusal else f"See `{listing}`, or make one with --create TYPE.")
    )


def find_instances(gcloud: Gcloud, names: Sequence[str]) -> Machines:
    with ThreadPool(_AT_ONCE) as pool:
        found = pool.map(lambda name: gcloud.read("instances", "describe", name), names)
    if None in found:
        raise CommandError(
            f"Found no instance named {names[found.index(None)]} in {gcloud.zone} of project "
            f"{gcloud.project}. `gcloud compute instances list` shows those that exist."
        )
    return Instances(gcloud, found)
