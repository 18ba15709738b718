"""A TPU that Podling creates, makes again when it is preempted, and deletes."""

import dataclasses
import math
import shlex
import subprocess
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool

from podling_host.base.errors import CommandError
from podling_host.cluster.tpu_types import TpuType
from podling_host.launcher.cloud.existing import CHANGE_SECONDS, ExistingMachines
from podling_host.launcher.cloud.gcloud import ErrorKind, Gcloud, GcloudError, OutOfTimeError
from podling_host.launcher.cloud.machines import Machines, NotFoundError, Slice
from podling_host.launcher.cloud.ownership import LABEL, OwnerToken
from podling_host.launcher.cluster import Host, say

# How long each thing may take: capacity to come back, unless --max-hours says; a preemption to
# show in the TPU's state; an interrupted request to show as a TPU; and a deletion to be accepted.
_CAPACITY_SECONDS = 12 * 3600
_PREEMPTION_SECONDS = 180
_REQUEST_SECONDS = 15
_DELETION_SECONDS = 15 * 60


@dataclass(frozen=True)
class TpuRequest:
    tpu: TpuType
    spot: bool
    runtime_version: str

    def flags(self) -> list[str]:
        flags = [f"--accelerator-type={self.tpu.accelerator_type}"]
        return [*flags, f"--version={self.runtime_version}", *(["--spot"] if self.spot else [])]

    def fits(self, node: Slice) -> bool:
        wanted = (self.tpu.accelerator_type, self.spot, self.runtime_version)
        return wanted == (node.type, node.spot, node.runtime_version)


def _answers(host: Host) -> bool:
    assert host.shell
    try:
        # A host that is shutting down has ended the job, and may still let a login in.
        command = [*host.shell, 'test "$(systemctl is-system-running)" != stopping']
        return not subprocess.run(command, input=b"", capture_output=True, timeout=60).returncode
    except subprocess.TimeoutExpired:
        return False


class ManagedTpu(ExistingMachines):
    """With no order it only takes over, for deletion, a TPU that an earlier run created."""

    def __init__(
        self, gcloud: Gcloud, name: str, order: TpuRequest | None, delete_after: bool
    ) -> None:
        # Giving up on a short break in the network would cost money, or the job.
        super().__init__(dataclasses.replace(gcloud, retry_seconds=60), name)
        self._order, self._delete_after = order, delete_after
        self._timed = gcloud  # keeps the deadline, which `release` lifts
        self._owner = OwnerToken(gcloud.project, gcloud.zone, name)
        self._hosts: list[Host] = []
        self._requesting = False  # gcloud has not said how a request to create it ended
        self._unused = False  # asked for, and not yet handed to the job
        self._refused = False

    def _find(self) -> Slice | None:
        node = Slice.find(self._gcloud, self._name)
        self._seen = node or self._seen
        return node

    def _describe(self) -> Slice:
        if node := self._find():
            return node
        if self._seen:
            raise NotFoundError(f"{self} was deleted by someone else, so it is not made again.")
        raise NotFoundError(
            f"--delete-after is for a TPU that Podling created, but there is no {self}. "
            f"Add --create TYPE, or drop --delete-after."
        )

    def _last_known(self) -> Machines:
        return self._seen or Slice(self._gcloud, self._name, {})

    def _owns(self, node: Slice) -> bool:
        return node.labels.get(LABEL) == self._owner.token

    def _refusal(self, message: str) -> CommandError:
        self._refused = True
        return CommandError(message)

    def _check(self, node: Slice) -> None:
        """Refuses a TPU that is not this job's to use and delete."""
        if not self._owns(node):
            raise self._refusal(
                f"{node.title} exists, and Podling did not create it from this machine, so it will "
                f"never delete it. To run on it, drop --create and --delete-after; for a new TPU, "
                f"choose another name."
            )
        if node.state == "STOPPED":
            raise self._refusal(str(node.obstacle))
        if self._order and not node.lost and not self._order.fits(node):
            kind = "a spot TPU" if node.spot else "not a spot TPU"
            raise self._refusal(
                f"{node.title}, which an earlier run created, is {kind} and has the runtime "
                f"version {node.runtime_version}, but this run asks for "
                f"{shlex.join(self._order.flags())}. Delete it, or choose another name."
            )

    def _creation(self, order: TpuRequest) -> list[str]:
        label = f"--labels={LABEL}={self._owner.token}"
        return self._gcloud.command("tpus", "tpu-vm", "create", self._name, *order.flags(), label)

    def _deletion_policy(self) -> str:
        if self._delete_after:
            return "It is deleted when the job ends, however it ends."
        if self._timed.deadline < math.inf:
            return "It is deleted if --max-hours runs out, and kept if the job ends sooner."
        return "It is kept, and bills, after the job; --delete-after would delete it."

    def preview(self) -> tuple[list[str], list[Host]]:
        self._released = True
        node = self._find() if self._order else self._describe()
        if node:
            self._check(node)
        if node and not (node.lost and self._order):
            notes = [node.obstacle or f"{node.title} is left from an earlier run, and is used."]
            return [*notes, self._deletion_policy()], node.unconnected_hosts()
        assert self._order
        commands = [*([node.deletion] if node else []), self._creation(self._order)]
        names = [f"{self._name}-{index}" for index in range(self._order.tpu.hosts)]
        hosts = [Host(name, ("ssh", name)) for name in names]
        return [*map(shlex.join, commands), self._deletion_policy()], hosts

    def hosts(self) -> list[Host]:
        if not self._owner.lock():
            raise self._refusal(
                f"Another `podling run` on this machine is in charge of {self}. Wait for it, end "
                f"it with `podling stop`, or choose another name."
            )
        while True:
            self._ensure_exists()
            try:
                self._hosts = super().hosts()
            except OutOfTimeError:
                raise
            except CommandError:
                self._hosts = []
                if not self._is_lost():
                    raise
            else:
                self._unused = False
                return self._hosts

    def _ensure_exists(self) -> None:
        first = self._seen is None
        # A TPU that vanishes under the job was deleted on purpose.
        node = self._find() if first and self._order else self._describe()
        if node and node.state == "DELETING" and first and self._order:
            say(f"waiting until {node.title} is deleted.")
            for _ in self._gcloud.tries(CHANGE_SECONDS):
                if not (node := self._find()):
                    break
        if node:
            self._check(node)
        if self._order and (node is None or node.lost):
            self._create(self._order, patient=not first)
        elif first and node:
            say(f"using {node.title}, which an earlier run created. {self._deletion_policy()}")

    def _create(self, order: TpuRequest, patient: bool) -> None:
        """Nobody watches a job that is preempted, so then it waits for capacity."""
        limit = _CAPACITY_SECONDS if self._timed.deadline == math.inf else math.inf
        said = None
        for attempt, _ in enumerate(self._gcloud.tries(limit if patient else 0)):
            try:
                node = self._find() if self._seen else None
                if node:
                    self._check(node)
                if node and not node.lost and node.state != "DELETING":
                    return  # a request that seemed to fail went through
                if node:
                    self._delete()
                if not attempt:
                    kind = f"{'spot ' * order.spot}{order.tpu.name}"
                    say(f"creating a {kind} named {self._name}. {self._deletion_policy()}")
                self._request(order)
                return
            except GcloudError as error:
                if error.kind not in (ErrorKind.CAPACITY, ErrorKind.QUOTA, ErrorKind.TRANSIENT):
                    raise
                if patient and error.kind is not said:
                    say(f"{error.summary}\nTrying again until it works or time runs out.")
                failure, said = error, error.kind
        raise failure

    def _request(self, order: TpuRequest) -> None:
        self._owner.write()
        self._unused = self._requesting = True
        try:
            self._gcloud.run(self._creation(order), CHANGE_SECONDS)
        except GcloudError as error:
            self._requesting = error.kind in (ErrorKind.TRANSIENT, ErrorKind.OTHER)
            raise
        self._requesting = False

    def _delete(self) -> None:
        """Looks at the label before each try, since the name may have passed to another TPU."""
        failure = CommandError(f"{self} is still there.")
        for attempt, _ in enumerate(self._gcloud.tries(_DELETION_SECONDS)):
            node = self._find()
            if node is None or not self._owns(node):
                return
            if not attempt:
                say(f"deleting {node.title}, which may take minutes")
            try:
                if node.state != "DELETING":
                    self._gcloud.run(node.deletion, CHANGE_SECONDS)
                    return
            except GcloudError as error:
                # A TPU may refuse while it is being created or updated.
                if error.kind not in (ErrorKind.TRANSIENT, ErrorKind.MISSING, ErrorKind.OTHER):
                    raise
                failure = error
        raise failure

    def preempted(self) -> bool:
        return self._is_lost() or super().preempted()

    def _is_lost(self) -> bool:
        if not self._order or self._refused:
            return False
        try:
            return self._watch(_PREEMPTION_SECONDS if self._order.spot else 0)
        except CommandError as error:  # It must not hide the job's own failure.
            say(f"cannot tell whether the TPU was preempted: {error}")
            return False

    def _watch(self, seconds: float) -> bool:
        # The hosts go down some time before the state changes.
        for _ in self._gcloud.tries(seconds):
            node = self._find()
            if node is None or not self._owns(node) or node.state in ("DELETING", "STOPPED"):
                return False
            if node.lost:
                say(f"{node.title} was {node.state.lower()}.")
                return True
            if node.state == "READY" and seconds:
                with ThreadPool(32) as pool:
                    if all(pool.map(_answers, self._hosts)):
                        return False
        return False

    def _leave(self) -> None:
        try:
            if not self._refused and self._owner.lock() and self._finish():
                return
        except CommandError as error:
            if self._seen or self._owner.is_written():
                bill = self._last_known().bill("was NOT deleted, and may still bill")
                raise CommandError(f"{error}\n{bill}", status=1) from None
        except KeyboardInterrupt:
            say(self._last_known().bill("may still bill, since its deletion was interrupted"))
            raise
        finally:
            self._owner.unlock()
        super()._leave()

    def _finish(self) -> bool:
        """Deletes the TPU if it should go. True if that has left nothing to report."""
        late = self._order is not None and self._timed.expired
        if not (self._delete_after or self._unused or late):
            return False
        for _ in self._gcloud.tries(_REQUEST_SECONDS if self._requesting else 0):
            if node := self._find():
                break
        if node is None and self._requesting:
            cost = "does not exist, but would bill if the interrupted request made it"
            say(self._last_known().bill(cost))
        elif node is None and self._unused and not self._seen:
            say("no TPU was created, and nothing bills.")
        elif node is None or not self._owns(node):
            return False
        else:
            self._delete()
            self._owner.erase()
            say(f"{node.title} is deleted, and no longer bills.")
        return True
