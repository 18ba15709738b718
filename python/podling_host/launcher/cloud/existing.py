"""Machines that Podling uses and leaves as they are."""

import dataclasses
import math

from podling_host.base.errors import CommandError
from podling_host.launcher.agent_pool import LOST
from podling_host.launcher.cloud import machines
from podling_host.launcher.cloud.gcloud import Gcloud
from podling_host.launcher.cloud.machines import Machines, NotFoundError
from podling_host.launcher.cluster import Cluster, Host, say

CHANGE_SECONDS = 30 * 60


class ExistingMachines(Cluster):
    def __init__(self, gcloud: Gcloud, name: str, instances: tuple[str, ...] = ()) -> None:
        self._gcloud, self._name, self._instances = gcloud, name, instances
        self._seen: Machines | None = None
        self._released = False

    def __str__(self) -> str:
        what = self._seen.title if self._seen else f"TPU {self._name}"
        return f"{what} in {self._gcloud.zone} of project {self._gcloud.project}"

    def _describe(self) -> Machines:
        if self._instances:
            self._seen = machines.find_instances(self._gcloud, self._instances)
        else:
            self._seen = machines.find(self._gcloud, self._name, like=self._seen)
        return self._seen

    def hosts(self) -> list[Host]:
        for attempt, _ in enumerate(self._gcloud.tries(CHANGE_SECONDS)):
            found = self._describe()
            if not found.obstacle:
                say(f"connecting to {self}.")
                return found.hosts()
            if not found.changing:
                break
            if not attempt:
                say(f"waiting for {found.title} to be ready.")
        raise CommandError(str(found.obstacle))

    def preview(self) -> tuple[list[str], list[Host]]:
        self._released = True
        found = self._describe()
        notes = [found.obstacle] if found.obstacle else []
        return [*notes, f"{found.title} would be left as it is."], found.unconnected_hosts()

    def preempted(self) -> bool:
        """They are never made again, but a job must not wait for machines that will not return."""
        try:
            found = self._describe()
        except NotFoundError:
            raise CommandError(f"{self} was deleted while the job ran.", LOST) from None
        except CommandError:  # It must not hide the job's own failure.
            return False
        if found.obstacle and not found.changing:
            raise CommandError(found.obstacle, LOST)
        return False

    def release(self) -> None:
        if not self._released:
            self._released = True
            self._gcloud = dataclasses.replace(self._gcloud, deadline=math.inf)
            self._leave()

    def _leave(self) -> None:
        """Says what still bills."""
        try:
            say(self._describe().bill())
        except NotFoundError:
            if self._seen:
                say(f"{self._seen.title} no longer exists, and does not bill.")
        except CommandError:
            if self._seen:
                say(self._seen.bill("may still bill; gcloud cannot tell now"))
