"""Machines that Podling uses and leaves as they are."""

import dataclasses
import math
from collections.abc import Collection

from podling_host.base.errors import CommandError
from podling_host.launcher.agent_pool import LOST
from podling_host.launcher.cloud import machines
from podling_host.launcher.cloud.gcloud import Gcloud
from podling_host.launcher.cloud.machines import CHANGING, Machines, NotFoundError, Phase
from podling_host.launcher.cloud.ownership import OwnerToken
from podling_host.launcher.cluster import Cluster, Host, say

CHANGE_SECONDS = 30 * 60
_KINDS = (machines.Slice, machines.Instances, machines.Group, machines.QueuedSlice)


class ExistingMachines(Cluster):
    def __init__(self, gcloud: Gcloud, name: str, instances: tuple[str, ...] = ()) -> None:
        self._gcloud, self._name, self._instances = gcloud, name, instances
        self._seen: Machines | None = None
        self._released = self._is_gone = False

    def __str__(self) -> str:
        what = self._seen.title if self._seen else f"TPU {self._name}"
        return f"{what} in {self._gcloud.zone} of project {self._gcloud.project}"

    def _describe(self) -> Machines:
        if self._instances:
            self._seen = machines.find_instances(self._gcloud, self._instances)
        else:
            kinds = (type(self._seen),) if self._seen else _KINDS
            self._seen = machines.find_any(self._gcloud, self._name, kinds)
        return self._seen

    def _note(self, found: Machines) -> str:
        """When it is deleted without any launcher."""
        owner = OwnerToken(self._gcloud.project, self._gcloud.zone, self._name)
        return " ".join(filter(None, (owner.note(found.labels), found.describe_limit())))

    def _wait(self, phases: Collection[Phase], seconds: float) -> Machines:
        said = None
        for _ in self._gcloud.tries(seconds):
            found = self._describe()
            if found.phase not in phases:
                break
            if found.phase is not said:
                say(f"waiting for {found.title}, which {found.phase.value}.")
            said = found.phase
        return found

    def _ready(self) -> Machines:
        found = self._wait(CHANGING, CHANGE_SECONDS)
        if found.obstacle:
            raise CommandError(found.obstacle)
        return found

    def hosts(self) -> list[Host]:
        found = self._ready()
        say(f"connecting to {self}. {self._note(found)}".rstrip())
        return found.hosts()

    def preview(self) -> tuple[list[str], list[Host]]:
        self._released = True
        found = self._describe()
        notes = [found.obstacle] if found.obstacle else []
        notes.append(f"{found.title} would be left as it is. {self._note(found)}".rstrip())
        return notes, found.unconnected_hosts()

    def preempted(self) -> bool:
        """They are never made again, but a job must not wait for machines that will not return."""
        try:
            found = self._describe()
        except NotFoundError:
            note = self._note(self._seen) if self._seen else ""
            reason = f" It was set up so: {note}" if note else ""
            raise CommandError(f"{self} was deleted while the job ran.{reason}", LOST) from None
        except CommandError:  # It must not hide the job's own failure.
            return False
        if found.obstacle and found.phase not in CHANGING:
            raise CommandError(found.obstacle, LOST)
        return False

    def release(self) -> bool:
        if not self._released:
            self._released = True
            self._gcloud = dataclasses.replace(self._gcloud, deadline=math.inf)
            self._leave()
        return self._is_gone

    def _leave(self) -> None:
        """Says what still bills."""
        try:
            found = self._describe()
            say(found.bill(note="" if found.idle_cost else self._note(found)))
        except NotFoundError:
            self._is_gone = True
            if self._seen:
                say(f"{self._seen.title} no longer exists, and does not bill.")
        except CommandError:
            if self._seen:
                say(self._seen.bill("may still bill; gcloud cannot tell now"))
