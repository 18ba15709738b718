"""A TPU that Podling creates, makes again when it is preempted, and deletes."""

import contextlib
import dataclasses
import math
import shlex
import subprocess
from multiprocessing.pool import ThreadPool

from podling_host.base.errors import CommandError
from podling_host.launcher.cloud import machines
from podling_host.launcher.cloud.existing import CHANGE_SECONDS, ExistingMachines
from podling_host.launcher.cloud.gcloud import ErrorKind, Gcloud, GcloudError, OutOfTimeError
from podling_host.launcher.cloud.machines import LOST, Machines, NotFoundError, Phase
from podling_host.launcher.cloud.orders import ORDER_LABEL, Order, capacity_seconds
from podling_host.launcher.cloud.ownership import LABEL, OwnerToken
from podling_host.launcher.cloud.self_deletion import MARGIN, Plan
from podling_host.launcher.cluster import Host, say

# How long each thing may take: a preemption to show in the TPU's state; an interrupted request to
# show as a TPU; and a deletion to be accepted.
_PREEMPTION_SECONDS = 180
_REQUEST_SECONDS = 15
_DELETION_SECONDS = 15 * 60
# A queued resource comes before its node, since only it is there throughout.
_KINDS = (machines.QueuedSlice, machines.Slice, machines.Instances, machines.Group)
_WORTH_WAITING = (ErrorKind.CAPACITY, ErrorKind.QUOTA, ErrorKind.TRANSIENT)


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

    def __init__(self, gcloud: Gcloud, name: str, order: Order | None, delete_after: bool) -> None:
        # Giving up on a short break in the network would cost money, or the job.
        super().__init__(dataclasses.replace(gcloud, retry_seconds=60), name)
        self._order, self._delete_after = order, delete_after
        # `release` lifts gcloud's. Only what this run may create is deleted when it passes.
        self._deadline = gcloud.deadline if order else math.inf
        self._kind = order.kind if order else None
        self._owner = OwnerToken(gcloud.project, gcloud.zone, name)
        self._hosts: list[Host] = []
        self._requesting = False  # gcloud has not said how a request to create it ended
        self._unused = False  # asked for, and not yet handed to the job
        self._is_new = False  # this run has asked for it
        self._has_run = False
        self._refused = False

    def _find(self) -> Machines | None:
        kind = type(self._seen) if self._seen else self._kind
        found = kind.find(self._gcloud, self._name) if kind else self._find_any()
        self._seen = found or self._seen
        return found

    def _find_any(self) -> Machines | None:
        """One name has one token, so it must not stand for TPUs of two kinds."""
        try:
            self._seen = machines.find_any(self._gcloud, self._name, _KINDS)
        except NotFoundError:
            return None
        return self._seen

    def _first_look(self) -> Machines | None:
        # The second look fails if the API that the order needs refuses this account.
        return self._find_any() or self._find() if self._order else self._describe()

    def _describe(self) -> Machines:
        if found := self._find():
            return found
        if self._seen:
            raise NotFoundError(f"{self} was deleted by someone else, so it is not made again.")
        if self._order:
            raise NotFoundError(f"gcloud has created {self}, but does not find it. Try again.")
        raise NotFoundError(
            f"--delete-after is for a TPU that Podling created, but there is no {self}. "
            f"Add --create TYPE, or drop --delete-after."
        )

    def _last_known(self) -> Machines:
        return self._seen or (self._kind or machines.Slice).unseen(self._gcloud, self._name)

    def _owns(self, found: Machines) -> bool:
        return found.labels.get(LABEL) == self._owner.token

    def _refusal(self, message: str) -> CommandError:
        self._refused = True
        return CommandError(message)

    def _check(self, found: Machines) -> None:
        """Refuses a TPU that is not this job's to use and delete."""
        if not self._owns(found):
            raise self._refusal(
                f"{found.title} exists, and Podling did not create it from this machine, so it "
                f"will never delete it. To run on it, drop --create and --delete-after; for a new "
                f"TPU, choose another name."
            )
        if found.phase is Phase.STOPPED:
            raise self._refusal(str(found.obstacle))
        is_kept = found.phase not in (*LOST, Phase.DELETING)
        if self._order and is_kept and found.labels.get(ORDER_LABEL) != self._order.fingerprint():
            raise self._refusal(
                f"An earlier run created {found.title} with other options than this run's. "
                f"Delete it, or choose another name; or drop --create to run on it as it is."
            )

    def _plan(self, kind: type[Machines]) -> Plan:
        owner, deadline = self._owner.token, self._deadline
        return Plan(self._gcloud, kind, self._name, owner, deadline, self._delete_after)

    def _deletion_policy(self) -> str:
        if self._delete_after:
            return "It is to be deleted when the job ends."
        if self._deadline < math.inf:
            return "It is to be deleted if --max-hours runs out."
        return "It is kept, and bills, after the job; --delete-after would delete it."

    def preview(self) -> tuple[list[str], list[Host]]:
        self._released = True
        found = self._first_look()
        if found:
            self._check(found)
        if found and not (found.phase in LOST and self._order):
            notes = [found.obstacle or f"{found.title} is left from an earlier run, and is used."]
            policy = f"{self._deletion_policy()} {found.describe_limit()}".rstrip()
            return [*notes, policy], found.unconnected_hosts()
        assert self._order
        self._order.check(self._gcloud)
        commands = found.deletions() if found else []
        commands += self._order.commands(self._gcloud, self._name, self._owner)
        names = [f"{self._name}-{index}" for index in range(self._order.tpu.hosts)]
        hosts = [Host(name, ("ssh", name)) for name in names]
        return [*map(shlex.join, commands), self._deletion_policy()], hosts

    def hosts(self) -> list[Host]:
        if not self._owner.lock():
            raise self._refusal(
                f"Another `podling run` on this machine is in charge of {self}. Wait for it, end "
                f"it with `podling stop`, or choose another name."
            )
        if not self._seen:
            self._begin()
        for _ in self._gcloud.tries(self._patience()):
            try:
                self._connect()
            except OutOfTimeError:
                raise
            except CommandError as error:
                self._hosts, failure = [], error
                is_passing = isinstance(error, GcloudError) and error.kind is ErrorKind.TRANSIENT
                if is_passing and self._is_patient():
                    continue
                if not self._is_lost(is_waiting_over=True):
                    raise
                self._create(patient=True)
            else:
                self._unused, self._has_run = False, True
                return self._hosts
        raise failure

    def _is_patient(self) -> bool:
        return self._order is not None and (self._order.queued or self._has_run)

    def _patience(self) -> float:
        """Under --max-hours a wait ends with an error that says so."""
        return math.inf if self._deadline < math.inf else capacity_seconds(self._gcloud)

    def _begin(self) -> None:
        found = self._first_look()
        if found and found.phase is Phase.DELETING and self._order:
            say(f"waiting until {found.title} is deleted.")
            for _ in self._gcloud.tries(CHANGE_SECONDS):
                if not (found := self._find()):
                    break
        if found:
            self._check(found)
        if self._order and (found is None or found.phase in LOST):
            self._order.check(self._gcloud)
            self._create(patient=self._order.queued)
        elif found:
            say(f"using {found.title}, which an earlier run created. {self._deletion_policy()}")

    def _connect(self) -> None:
        if self._is_patient():
            self._wait([Phase.QUEUED], self._patience())
        found = self._ready()
        self._check(found)
        say(f"connecting to {self}.")
        self._hosts = found.hosts()
        self._arrange_deletion(found)

    def _arrange_deletion(self, found: Machines) -> None:
        """Makes sure that what was promised of deletion holds without this launcher."""
        plan, earlier = self._plan(type(found)), self._owner.note(found.labels)
        was_given_limit = self._is_new and self._order and self._order.run_seconds(self._gcloud)
        is_limited = self._deadline < math.inf and (
            was_given_limit or found.limit < self._deadline + MARGIN
        )
        try:
            if plan or not self._is_new:
                plan.set(self._hosts)
                self._owner.write_note(earlier := "")
            if plan:
                plan.check(self._hosts[0])
                self._owner.write_note(str(plan))
        except OutOfTimeError:
            raise
        except CommandError as error:
            if plan and not is_limited:
                raise CommandError(
                    f"the job was not started, since the TPU would bill for ever if this machine "
                    f"went off. {error}"
                ) from None
            if plan:
                say(f"{error}\nSo if this machine goes off, it bills until Google's own limit.")
            elif earlier:
                say(f"{error}\nSo an earlier run's timer stays.")
        if note := self._note(found):
            say(f"{found.title} needs no launcher to end. {note}")

    def _create(self, patient: bool) -> None:
        """In place of the one that is there. With `patient` it waits for capacity."""
        assert self._order
        said, is_old = None, self._seen is not None
        for attempt, _ in enumerate(self._gcloud.tries(self._patience() if patient else 0)):
            try:
                if found := self._find() if is_old or attempt else None:
                    self._check(found)
                    if not is_old and found.phase not in (*LOST, Phase.DELETING):
                        return  # a request that seemed to fail went through
                    self._delete()
                is_old = False
                if not attempt:
                    say(f"creating a {self._order} named {self._name}. {self._deletion_policy()}")
                self._request(self._order)
                return
            except GcloudError as error:
                # Nobody watches a job that was preempted, and its order has worked before.
                if error.kind.needs_user or not (self._has_run or error.kind in _WORTH_WAITING):
                    raise
                if patient and error.kind is not said:
                    say(f"{error.summary}\nTrying again until it works or time runs out.")
                failure, said = error, error.kind
        raise failure

    def _request(self, order: Order) -> None:
        if self._owner.is_written():
            self._delete_parts(order.kind)  # a template holds its limit, and cannot be changed
        self._owner.write(self._plan(order.kind).startup_script())
        self._unused = self._is_new = True
        self._seen = self._seen if type(self._seen) is order.kind else None
        *parts, creation = order.commands(self._gcloud, self._name, self._owner)
        for command in parts:
            self._gcloud.run(command)
        self._requesting = True
        try:
            self._gcloud.run(creation, CHANGE_SECONDS)
        except GcloudError as error:
            self._requesting = error.kind in (ErrorKind.TRANSIENT, ErrorKind.OTHER)
            raise
        self._requesting = False

    def _delete(self) -> None:
        """Looks at the label before each try, since the name may have passed to another TPU."""
        failure = CommandError(f"{self} is still there.")
        for attempt, _ in enumerate(self._gcloud.tries(_DELETION_SECONDS)):
            found = self._find()
            if found is None or not self._owns(found):
                break
            if not attempt:
                say(f"deleting {found.title}, which may take minutes")
            try:
                if found.phase is not Phase.DELETING:
                    self._gcloud.run(found.deletion, CHANGE_SECONDS)
                    break
            except GcloudError as error:
                # A TPU may refuse while it is being created or updated.
                if error.kind.needs_user:
                    raise
                failure = error
        else:
            raise failure
        self._delete_parts(type(self._last_known()))

    def _delete_parts(self, kind: type[Machines]) -> None:
        for command in kind.parts(self._gcloud, self._owner.token):
            try:
                self._gcloud.run(command)
            except GcloudError as error:
                if error.kind is not ErrorKind.MISSING:
                    say(f"{error.summary}\nWhat it leaves does not bill.")

    def preempted(self) -> bool:
        return self._is_lost() or super().preempted()

    def _is_lost(self, is_waiting_over: bool = False) -> bool:
        if not self._order or self._refused:
            return False
        try:
            phase = self._watch()
        except CommandError as error:  # It must not hide the job's own failure.
            say(f"cannot tell whether the TPU was preempted: {error}")
            return False
        # Maintenance that does not end is cured by another TPU, if this one's disks may go.
        may_go = self._order.spot or self._delete_after or self._unused
        is_lost = (
            phase is Phase.PREEMPTED
            or (phase is Phase.MAINTENANCE and (may_go or not is_waiting_over))
            or (phase is Phase.ENDED and self._unused and self._has_run)
        )
        if is_lost and phase and is_waiting_over:
            say(f"{self._last_known().title} {phase.value}.")
        return is_lost

    def _watch(self) -> Phase | None:
        """What has become of the TPU. None if it is no longer this job's."""
        # The hosts go down some time before the state changes.
        for _ in self._gcloud.tries(_PREEMPTION_SECONDS):
            found = self._find()
            if found is None:
                return Phase.PREEMPTED if self._seen and self._seen.was_taken_away() else None
            if not self._owns(found):
                return None
            if found.phase is Phase.READY:
                with ThreadPool(32) as pool:
                    if all(pool.map(_answers, self._hosts)):
                        break
            elif found.phase is not Phase.STARTING:
                break
        return found.phase if found else None

    def _leave(self) -> None:
        try:
            if not self._refused and self._owner.lock() and self._finish():
                return
        except CommandError as error:
            if self._seen or self._owner.is_written():
                known = self._last_known()
                bill = known.bill("was NOT deleted, and may still bill", self._note(known))
                raise CommandError(f"{error}\n{bill}", status=1) from None
        except KeyboardInterrupt:
            say(self._last_known().bill("may still bill, since its deletion was interrupted"))
            raise
        finally:
            self._owner.unlock()
        super()._leave()

    def _lift_timer(self) -> None:
        """The job has ended in time, and its results may be on the TPU's disks."""
        if self._hosts and self._deadline < math.inf:
            # Otherwise the bill names the timer that stays.
            with contextlib.suppress(CommandError):
                plan = self._plan(type(self._last_known()))
                dataclasses.replace(plan, deadline=math.inf).set(self._hosts)
                self._owner.write_note("")

    def _finish(self) -> bool:
        """Deletes the TPU if it should go. True if that has left nothing to report."""
        is_late = dataclasses.replace(self._gcloud, deadline=self._deadline).expired
        if not (self._delete_after or self._unused or is_late):
            self._lift_timer()
            return False
        for _ in self._gcloud.tries(_REQUEST_SECONDS if self._requesting else 0):
            if found := self._find():
                break
        if found and self._owns(found):
            self._delete()
            self._owner.erase()
            self._is_gone = True
            say(f"{found.title} is deleted, and no longer bills.")
            return True
        if self._owner.is_written():
            self._delete_parts(type(self._last_known()))
        if found is None and self._requesting:
            cost = "does not exist, but would bill if the interrupted request made it"
            say(self._last_known().bill(cost))
        elif found is None and self._unused and not self._seen:
            say("no TPU was created, and nothing bills.")
        else:
            return False
        return True
