"""What a name stands for in Google Cloud, as gcloud described it at one moment."""

import dataclasses
import enum
import math
import re
import shlex
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from datetime import datetime
from multiprocessing.pool import ThreadPool
from typing import Any

from podling_host.base.errors import CommandError
from podling_host.launcher.cloud import logins
from podling_host.launcher.cloud.gcloud import ErrorKind, Gcloud, GcloudError, Scope
from podling_host.launcher.cloud.ownership import LABEL
from podling_host.launcher.cluster import Host

# Each gcloud is a large Python process. A ThreadPool, unlike an executor, does not delay Ctrl-C.
_AT_ONCE = 8
GROUPS = ("instance-groups", "managed")
_REPLACE = "It cannot start again: delete it, and make another with --create."


class NotFoundError(CommandError):
    pass


class Phase(enum.Enum):
    """What the states of all kinds of machines come to."""

    READY = "is ready"
    QUEUED = "is queued for capacity"
    STARTING = "is not ready yet"
    MAINTENANCE = "is under maintenance"
    STOPPED = "is stopped"
    DELETING = "is being deleted"
    PREEMPTED = "was preempted"
    ENDED = "has ended"  # for good, but not by preemption


CHANGING = (Phase.QUEUED, Phase.STARTING, Phase.MAINTENANCE)
LOST = (Phase.PREEMPTED, Phase.ENDED)


def utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


def _seconds(timestamp: str) -> float:
    return datetime.strptime(re.sub(r"\.\d+", "", timestamp), "%Y-%m-%dT%H:%M:%S%z").timestamp()


class Machines(ABC):
    title: str
    labels: dict[str, str]
    deletion: list[str]
    phase = Phase.READY
    # Why no command can run there now.
    obstacle: str | None = None
    # What it costs if it is not running.
    idle_cost: str | None = None
    # When the cloud's own limit deletes it.
    limit = math.inf

    def __init__(self, gcloud: Gcloud) -> None:
        self._gcloud = gcloud

    @classmethod
    @abstractmethod
    def find(cls, gcloud: Gcloud, name: str) -> "Machines | None": ...

    @classmethod
    @abstractmethod
    def unseen(cls, gcloud: Gcloud, name: str) -> "Machines":
        """One that was asked for, and that gcloud has not described."""

    @classmethod
    @abstractmethod
    def api_paths(cls, gcloud: Gcloud) -> dict[str, str]:
        """The REST `api`, and its paths to `describe` and `delete` the one that is named {}."""

    @classmethod
    def parts(cls, gcloud: Gcloud, owner: str) -> list[list[str]]:
        """The commands that delete what Podling made beside it, none of which bills."""
        return []

    def was_taken_away(self) -> bool:
        """Now that it no longer exists: whether that is the cloud's doing."""
        return False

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

    def deletions(self) -> list[list[str]]:
        owner = self.labels.get(LABEL)
        return [self.deletion, *(self.parts(self._gcloud, owner) if owner else [])]

    def describe_limit(self) -> str:
        if self.limit == math.inf:
            return ""
        return f"Google deletes it at {utc(self.limit)}, a limit that cannot be moved."

    def bill(self, cost: str | None = None, note: str = "") -> str:
        text = f"{self.title} {cost or self.idle_cost or 'still bills'}. {note}".rstrip()
        return "\n  ".join([f"{text} To delete it:", *map(shlex.join, self.deletions())])


class Slice(Machines):
    """A node of the Cloud TPU API."""

    def __init__(self, gcloud: Gcloud, name: str, node: dict[str, Any]) -> None:
        super().__init__(gcloud)
        self._name, self._node = name, node
        self.labels = node.get("labels", {})
        kind, state = node.get("acceleratorType"), node.get("state", "STATE_UNSPECIFIED")
        self.title = f"TPU {name} ({kind})" if kind else f"TPU {name}"
        self.deletion = gcloud.command("tpus", "tpu-vm", "delete", name)
        if queued := node.get("queuedResource"):
            request = queued.rpartition("/")[2]
            self.deletion = gcloud.command("tpus", "queued-resources", "delete", request, "--force")

        remedy = "Try again later."
        if state in ("PREEMPTED", "TERMINATED"):
            self.phase, remedy = Phase.PREEMPTED, _REPLACE
            self.idle_cost = f"is {state} and does not bill, but holds quota"
        elif state == "STOPPED":
            start = gcloud.command("tpus", "tpu-vm", "start", name)
            self.phase, remedy = Phase.STOPPED, f"Start it with `{shlex.join(start)}`."
            self.idle_cost = "is STOPPED and does not bill"
        elif state == "DELETING":
            self.phase, remedy = Phase.DELETING, "Make another with --create."
            self.idle_cost = "is being deleted"
        elif state != "READY":
            self.phase = Phase.MAINTENANCE if state == "REPAIRING" else Phase.STARTING
        if state != "READY":
            self.obstacle = f"{self.title} is {state}, not READY. {remedy}"
        elif node.get("health") == "UNHEALTHY_MAINTENANCE":
            self.phase = Phase.MAINTENANCE
            self.obstacle = f"{self.title} is READY, but UNHEALTHY_MAINTENANCE. {remedy}"

    @classmethod
    def find(cls, gcloud: Gcloud, name: str) -> "Slice | None":
        node = gcloud.read("tpus", "tpu-vm", "describe", name)
        return None if node is None else Slice(gcloud, name, node)

    @classmethod
    def unseen(cls, gcloud: Gcloud, name: str) -> "Slice":
        return Slice(gcloud, name, {})

    @classmethod
    def api_paths(cls, gcloud: Gcloud) -> dict[str, str]:
        node = f"v2/projects/{gcloud.project}/locations/{gcloud.zone}/nodes/{{}}"
        return {"api": "tpu", "describe": node, "delete": node}

    def _endpoints(self) -> list[dict[str, Any]]:
        # A host has one endpoint on each of the node's networks, the primary one first.
        networks = len(self._node.get("networkConfigs", ())) or 1
        return list(self._node.get("networkEndpoints", [])[::networks])

    def addresses(self) -> dict[str, str]:
        endpoints = enumerate(self._endpoints())
        return {f"{self._name}-{i}": it.get("ipAddress", "") for i, it in endpoints}

    def _shells(self) -> list[tuple[str, ...]]:
        gcloud, words = self._gcloud, ("tpus", "tpu-vm", "ssh", self._name, "--worker=all")
        if all(it.get("accessConfig", {}).get("externalIp") for it in self._endpoints()):
            return logins.shells(gcloud, gcloud.command(*words))
        # Unlike `compute ssh`, this never takes IAP unasked, and only its alpha knows of it.
        tunnel = gcloud.command(*words, "--tunnel-through-iap", alpha=True)
        return logins.internal_shells(gcloud, gcloud.command(*words, "--internal-ip"), tunnel)


class QueuedSlice(Slice):
    """A queued resource for one node of the same name. It is there before the node, and after."""

    def __init__(self, gcloud: Gcloud, name: str, request: dict[str, Any], node: Any) -> None:
        asked = request.get("tpu", {}).get("nodeSpec", [{}])[0].get("node", {})
        super().__init__(gcloud, name, node or asked)
        self.labels = asked.get("labels", {})
        self.deletion = gcloud.command("tpus", "queued-resources", "delete", name, "--force")
        status = request.get("state", {})
        state, remedy = status.get("state", "CREATING"), "Try again later."
        if end := (node or {}).get("schedulingConfig", {}).get("terminationTimestamp"):
            self.limit = _seconds(end)
        if state == "ACTIVE" and node:
            return
        if state in ("SUSPENDING", "SUSPENDED", "FAILED"):
            is_preempted = state != "FAILED" and status.get("stateInitiator") == "SERVICE"
            self.phase = Phase.PREEMPTED if is_preempted else Phase.ENDED
            self.idle_cost = f"is {state} and does not bill, but its request holds quota"
            remedy = _REPLACE
            if error := status.get("failedData", {}).get("error"):
                remedy = f"{error.get('message')} {gcloud.remedy(str(error.get('message')))}"
        elif state == "DELETING":
            self.phase, self.idle_cost = Phase.DELETING, "is being deleted"
        elif state in ("PROVISIONING", "ACTIVE"):
            self.phase = Phase.STARTING
        else:
            self.phase, self.idle_cost = Phase.QUEUED, "is queued, and bills once it is granted"
        self.obstacle = f"The request for {self.title} is {state}. {remedy}".rstrip()

    @classmethod
    def find(cls, gcloud: Gcloud, name: str) -> "QueuedSlice | None":
        request = gcloud.read("tpus", "queued-resources", "describe", name)
        if request is None:
            return None
        is_active = request.get("state", {}).get("state") == "ACTIVE"
        node = gcloud.read("tpus", "tpu-vm", "describe", name) if is_active else None
        return cls(gcloud, name, request, node)

    @classmethod
    def unseen(cls, gcloud: Gcloud, name: str) -> "QueuedSlice":
        return cls(gcloud, name, {}, None)

    @classmethod
    def api_paths(cls, gcloud: Gcloud) -> dict[str, str]:
        place = f"v2/projects/{gcloud.project}/locations/{gcloud.zone}"
        return super().api_paths(gcloud) | {"delete": f"{place}/queuedResources/{{}}?force=true"}


_INSTANCE_PHASES = {
    "RUNNING": Phase.READY,
    "PENDING": Phase.QUEUED,
    "REPAIRING": Phase.MAINTENANCE,
    **dict.fromkeys(("TERMINATED", "STOPPED", "SUSPENDED"), Phase.STOPPED),
}


def _limit(instance: dict[str, Any]) -> float:
    scheduling, start = instance.get("scheduling", {}), instance.get("lastStartTimestamp")
    duration = scheduling.get("maxRunDuration")
    if start and duration and scheduling.get("instanceTerminationAction") == "DELETE":
        return _seconds(start) + int(duration["seconds"])
    return math.inf


class Instances(Machines):
    """Compute Engine instances."""

    def __init__(self, gcloud: Gcloud, instances: list[dict[str, Any]]) -> None:
        super().__init__(gcloud)
        self._instances = instances
        names = [instance["name"] for instance in instances]
        self.title = f"Instance {', '.join(names)}"
        self.labels = instances[0].get("labels", {}) if len(instances) == 1 else {}
        self.deletion = gcloud.command("instances", "delete", *names)
        self.limit = max(map(_limit, instances), default=math.inf)
        states = {instance["name"]: instance["status"] for instance in instances}
        stopped = [name for name in names if _INSTANCE_PHASES.get(states[name]) is Phase.STOPPED]
        if stopped and stopped == names:
            self.idle_cost = "is not running, but its disks still bill"
        if late := stopped or [name for name in names if states[name] != "RUNNING"]:
            name, state = late[0], states[late[0]]
            start = gcloud.command("instances", "resume" if state == "SUSPENDED" else "start", name)
            remedy = f"Start it with `{shlex.join(start)}`." if stopped else "Try again later."
            self.obstacle = f"Instance {name} is {state}, not RUNNING. {remedy}"
            self.phase = _INSTANCE_PHASES.get(state, Phase.STARTING)
        if self.phase is Phase.QUEUED:
            self.idle_cost = "is queued, and bills once it is granted"

    @classmethod
    def find(cls, gcloud: Gcloud, name: str) -> "Instances | None":
        instance = gcloud.read("instances", "describe", name)
        return instance and Instances(gcloud, [instance])

    @classmethod
    def unseen(cls, gcloud: Gcloud, name: str) -> "Instances":
        return Instances(gcloud, [{"name": name, "status": "PROVISIONING"}])

    @classmethod
    def api_paths(cls, gcloud: Gcloud) -> dict[str, str]:
        instance = f"projects/{gcloud.project}/zones/{gcloud.zone}/instances/{{}}"
        return {"api": "compute", "describe": instance, "delete": instance}

    def was_taken_away(self) -> bool:
        """A preempted instance is deleted, and so is one that has waited for capacity in vain."""
        target = f"--filter=targetId={self._instances[0]['id']}"
        zones = f"--zones={self._gcloud.zone}"
        operations = self._gcloud.read("operations", "list", target, zones, scope="global") or []
        kinds = {it["operationType"]: it.get("error") for it in operations}
        has_expired = kinds.get("insert") and "delete" not in kinds
        return bool("compute.instances.preempted" in kinds or has_expired)

    def addresses(self) -> dict[str, str]:
        return {
            it["name"]: it["networkInterfaces"][0].get("networkIP", "") for it in self._instances
        }

    def _shells(self) -> list[tuple[str, ...]]:
        def shell(instance: dict[str, Any]) -> list[tuple[str, ...]]:
            gcloud = dataclasses.replace(self._gcloud, zone=instance["zone"].rpartition("/")[2])
            command = gcloud.command("ssh", instance["name"])
            if any(it.get("accessConfigs") for it in instance["networkInterfaces"]):
                return logins.shells(gcloud, command)
            direct, tunnel = [*command, "--internal-ip"], [*command, "--tunnel-through-iap"]
            return logins.internal_shells(gcloud, direct, tunnel)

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

    def __init__(
        self, gcloud: Gcloud, name: str, group: dict[str, Any], members: list[Any], scope: Scope
    ) -> None:
        def describe(member: dict[str, Any]) -> Any:
            if member.get("instanceStatus", "PENDING") == "PENDING":  # still to be created
                return None
            *_, zone, _, instance = member["instance"].split("/")
            return dataclasses.replace(gcloud, zone=zone).read("instances", "describe", instance)

        with ThreadPool(_AT_ONCE) as pool:
            instances = [instance for instance in pool.map(describe, members) if instance]
        super().__init__(gcloud, sorted(instances, key=_worker_order))
        self.title = f"Instance group {name}"
        # A group has no labels, so Podling writes them into its description.
        pairs = (pair.partition("=") for pair in group.get("description", "").split(","))
        self.labels = {key: value for key, _, value in pairs}
        self.deletion = gcloud.command(*GROUPS, "delete", name, scope=scope)
        status = group.get("status", {})
        # Only a group that forms a TPU slice has these.
        states = {it.get("state") for it in status.get("appliedAcceleratorTopologies", ())}
        if not instances:
            self.idle_cost = "has no instances, but bills once it has"

        if "FAILED" in states or (states and self.phase is Phase.STOPPED):
            models = {it.get("scheduling", {}).get("provisioningModel") for it in instances}
            self.phase = Phase.PREEMPTED if "SPOT" in models else Phase.ENDED
            self.obstacle = f"The slice of {self.title} {self.phase.value}. {_REPLACE}"
        elif not members and not group.get("targetSize"):
            self.phase, self.obstacle = Phase.ENDED, f"{self.title} has no instances. {_REPLACE}"
        elif not members or len(instances) < len(members):
            check = status.get("bulkInstanceOperation", {}).get("lastProgressCheck", {})
            errors = [it.get("message", "") for it in check.get("error", {}).get("errors", ())]
            listing = gcloud.command(*GROUPS, "list-instances", name, scope=scope)
            self.phase = Phase.STARTING if instances else Phase.QUEUED
            self.obstacle = f"{self.title} has only {len(instances)} of its instances. " + (
                " ".join(errors) or f"It may be waiting for capacity: see `{shlex.join(listing)}`."
            )
        elif states - {"ACTIVE"} and not self.obstacle:
            self.phase = Phase.MAINTENANCE if "REACTIVATING" in states else Phase.STARTING
            self.obstacle = f"The chips of {self.title} are not connected yet. Try again later."

    @classmethod
    def find(cls, gcloud: Gcloud, name: str) -> "Group | None":
        scopes: tuple[Scope, ...] = ("zone", "region")
        for scope in scopes:
            group = gcloud.read(*GROUPS, "describe", name, scope=scope)
            members = group and gcloud.read(*GROUPS, "list-instances", name, scope=scope)
            if members is not None:
                return cls(gcloud, name, group, members, scope)
        return None

    @classmethod
    def unseen(cls, gcloud: Gcloud, name: str) -> "Group":
        return cls(gcloud, name, {}, [], "zone")

    @classmethod
    def api_paths(cls, gcloud: Gcloud) -> dict[str, str]:
        group = f"projects/{gcloud.project}/zones/{gcloud.zone}/instanceGroupManagers/{{}}"
        return {"api": "compute", "describe": group, "delete": group}

    @staticmethod
    def part_name(owner: str) -> str:
        """Of its template and its policy. With the token in it, it can be nobody else's."""
        return f"podling-{owner}"

    @classmethod
    def parts(cls, gcloud: Gcloud, owner: str) -> list[list[str]]:
        return [
            gcloud.command("instance-templates", "delete", cls.part_name(owner), scope="global"),
            gcloud.command("resource-policies", "delete", cls.part_name(owner), scope="region"),
        ]

    def was_taken_away(self) -> bool:
        return False


def find_any(gcloud: Gcloud, name: str, kinds: Sequence[type[Machines]]) -> Machines:
    refusal = None
    for kind in kinds:
        try:
            if machines := kind.find(gcloud, name):
                return machines
        except GcloudError as error:
            # A project or a role may cover only one of the two APIs, and their names differ.
            is_refused = error.kind in (ErrorKind.DISABLED, ErrorKind.PERMISSION, ErrorKind.INVALID)
            if len(kinds) == 1 or not (is_refused or "Invalid value" in error.said):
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
