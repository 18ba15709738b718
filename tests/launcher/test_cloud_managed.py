"""Creating and deleting TPUs: what bills afterwards, and what is never touched."""

import pickle

import pytest

from launcher.google_stand_in import failed_operation
from launcher.stand_in_cloud import (
    NO_CAPACITY,
    NO_LOGIN,
    NO_QUOTA,
    NO_SERVICE,
    PROJECT,
    WHERE,
    ZONE,
    Clock,
    Cloud,
    job,
)
from podling_host.base.errors import CommandError
from podling_host.launcher.cloud import cluster, existing, gcloud
from podling_host.launcher.options import Options

pytestmark = pytest.mark.long

DELETION = f"gcloud compute tpus tpu-vm delete pod {WHERE}\n"


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(gcloud, "time", clock := Clock())
    return clock


@pytest.fixture
def cloud(tmp_path, monkeypatch, clock):
    with Cloud(tmp_path, monkeypatch) as cloud:
        yield cloud


def tpu(create="v5e-8", **options):
    return cluster("pod", ZONE, PROJECT, create, **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"create": "v5e-8"}, ("v5litepod-8", "v2-alpha-tpuv5-lite", {})),
        ({"create": "v6e-8", "spot": True}, ("v6e-8", "v2-alpha-tpuv6e", {"spot": True})),
        ({"create": "v2-8"}, ("v2-8", "tpu-ubuntu2204-base", {})),
        ({"create": "v2-8", "runtime_version": "v2-alpha-tpuv5"}, ("v2-8", "v2-alpha-tpuv5", {})),
    ],
)
def test_it_creates_what_was_asked_for_and_says_that_it_bills(cloud, capsys, options, expected):
    job(tpu(**options))
    node = cloud["nodes"]["pod"]
    assert (node["acceleratorType"], node["runtimeVersion"], node["schedulingConfig"]) == expected
    assert capsys.readouterr().err.endswith(f"still bills. To delete it:\n  {DELETION}")


def test_the_same_command_takes_over_the_tpu_that_it_left(cloud, capsys):
    assert job(tpu())[0].address == job(tpu())[0].address
    for other in ({"create": "v6e-8"}, {"spot": True}):
        with pytest.raises(CommandError, match="Delete it, or choose another name"):
            job(tpu(**other, delete_after=True))
    assert cloud.changes() == ["create"]
    job(tpu(None, delete_after=True))
    assert not cloud["nodes"]
    assert capsys.readouterr().err.endswith("is deleted, and no longer bills.\n")


@pytest.mark.parametrize("labels", [{}, {"podling-owner": "acolleaguestoken"}])
@pytest.mark.parametrize("state", ["READY", "PREEMPTED"])
def test_another_tpu_of_the_same_name_is_never_deleted(cloud, capsys, labels, state):
    job(tpu(spot=True))  # leaves a token for this name
    cloud.add_tpu("pod", "v5litepod-8", labels=labels, state=state)
    for create in ("v5e-8", None):
        stored = pickle.dumps(pod := tpu(create, delete_after=True))
        with pytest.raises(CommandError, match="Podling did not create it"):
            job(pod)
        pickle.loads(stored).release()
        assert capsys.readouterr().err.endswith(DELETION)
    assert cloud.changes() == ["create"]


def test_nor_is_one_that_takes_the_name_meanwhile(cloud):
    cloud.set(name_gets_taken=True)
    with pytest.raises(CommandError, match="already exists"):
        job(tpu(delete_after=True))
    cloud.set(nodes={})
    pod = tpu(spot=True, delete_after=True)
    pod.hosts()
    cloud.add_tpu("pod", "v2-8", state="PREEMPTED")
    with pytest.raises(CommandError, match="is PREEMPTED"):
        pod.preempted()
    pod.release()
    assert "delete" not in cloud.changes()


def test_a_second_run_cannot_delete_the_tpu_under_the_first(cloud):
    first = tpu(delete_after=True)
    first.hosts()
    with pytest.raises(CommandError, match="Another `podling run`"):
        job(tpu(delete_after=True))
    assert cloud["nodes"]
    first.release()
    assert not cloud["nodes"]


def test_a_stored_cluster_deletes_its_own_tpu_and_not_a_later_one(cloud):
    stored = pickle.dumps(pod := tpu(delete_after=True))
    pod.hosts()
    del pod  # as when the launcher is killed
    pickle.loads(stored).release()
    assert not cloud["nodes"]
    job(tpu())
    pickle.loads(stored).release()
    assert cloud["nodes"]


@pytest.mark.parametrize(
    ("message", "remedy"), [(NO_CAPACITY, "another --zone"), (NO_QUOTA, "ask for more quota")]
)
def test_a_refused_request_says_what_to_do(cloud, capsys, message, remedy):
    cloud.fail("create", message)
    with pytest.raises(CommandError, match=remedy):
        job(tpu(spot=True))
    assert cloud.changes() == ["create"]
    assert capsys.readouterr().err.endswith("no TPU was created, and nothing bills.\n")


def test_a_tpu_that_the_job_never_reached_is_deleted_unasked(cloud):
    cloud.fail("ssh", "Permission denied (publickey).\n[ssh] exited with return code [255].")
    cloud.fail("delete", "FAILED_PRECONDITION: another operation is in progress", times=2)
    with pytest.raises(CommandError, match="ssh-add"):
        job(tpu())
    assert not cloud["nodes"]


def test_a_request_with_no_answer_is_not_called_free(cloud, capsys):
    cloud.fail("create", NO_SERVICE)
    with pytest.raises(CommandError, match="UNAVAILABLE"):
        job(tpu())
    assert capsys.readouterr().err.endswith(f"request made it. To delete it:\n  {DELETION}")


def test_a_failed_deletion_is_an_error_with_the_command(cloud):
    stored = pickle.dumps(pod := tpu(delete_after=True))
    pod.hosts()
    cloud.fail("compute", NO_LOGIN)
    for each in (pod, pickle.loads(stored)):
        with pytest.raises(CommandError, match=f"(?s)auth login.*NOT deleted.*{DELETION.strip()}$"):
            each.release()


def test_a_preempted_tpu_is_made_again_when_capacity_returns(cloud):
    pod = tpu(spot=True, delete_after=True)
    (old,) = pod.hosts()
    assert not pod.preempted()  # the script's own failure
    cloud.set(unreachable=[old.address], next_states=["READY", "READY", "STOPPING", "PREEMPTED"])
    assert pod.preempted()
    cloud.fail("create", NO_CAPACITY, times=2)
    (new,) = job(pod)
    assert new.address != old.address
    assert cloud.changes() == ["create", "delete", "create", "create", "create", "delete"]


@pytest.mark.parametrize(
    "message",
    [
        failed_operation(10, "The TPU was preempted while it was being created."),
        failed_operation(9, "The node is in an unexpected state."),
        failed_operation(8, "Resources are unavailable."),
        "Something that nobody has seen yet.",
    ],
)
def test_any_passing_failure_to_make_it_again_is_waited_out(cloud, message):
    pod = tpu(spot=True)
    pod.hosts()
    cloud.preempt("pod")
    cloud.fail("create", message, times=1)
    assert pod.hosts()
    assert cloud.changes() == ["create", "delete", "create", "create"]


@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        (failed_operation(7, "The caller may not."), "your account has the roles"),
        (failed_operation(16, "Bad credentials."), "gcloud auth login"),
        ("This API method requires billing to be enabled.", "Link a billing account"),
    ],
)
def test_but_not_one_that_only_the_user_can_mend(cloud, message, remedy):
    pod = tpu(spot=True)
    pod.hosts()
    cloud.preempt("pod")
    cloud.fail("create", message)
    with pytest.raises(CommandError, match=remedy):
        pod.hosts()
    assert cloud.changes() == ["create", "delete", "create"]


def test_maintenance_is_waited_for_and_then_the_job_starts_again(cloud):
    pod = tpu()
    (old,) = pod.hosts()
    cloud.set(next_states=["READY UNHEALTHY_MAINTENANCE"] * 3 + ["READY"])
    assert pod.preempted()
    assert pod.hosts() == [old]
    assert cloud.changes() == ["create"]


@pytest.mark.parametrize("spot", [False, True])
def test_maintenance_without_end_replaces_only_a_tpu_whose_disks_may_go(cloud, monkeypatch, spot):
    monkeypatch.setattr(existing, "CHANGE_SECONDS", 3)
    pod = tpu(spot=spot)
    (old,) = pod.hosts()
    cloud.set(next_states=["READY UNHEALTHY_MAINTENANCE"])
    if spot:
        assert pod.hosts()[0].address != old.address
    else:
        with pytest.raises(CommandError, match="READY, but UNHEALTHY_MAINTENANCE"):
            job(pod)
        assert cloud.changes() == ["create"]


def test_a_host_that_answers_while_it_shuts_down_counts_as_going(cloud):
    pod = tpu(spot=True)
    (host,) = pod.hosts()
    (cloud.home(host.address) / "stopping").touch()
    cloud.set(next_states=["READY", "PREEMPTED"])
    assert pod.preempted()


def test_a_preemption_before_the_job_starts_or_between_runs(cloud):
    cloud.set(next_states=["PREEMPTED"])
    job(tpu(spot=True))
    cloud.set_state("pod", "PREEMPTED")
    job(tpu(spot=True))
    assert cloud.changes() == ["create", "delete", "create", "delete", "create"]


def test_one_that_the_user_deletes_stays_deleted(cloud, capsys):
    pod = tpu(spot=True)
    pod.hosts()
    cloud.set(nodes={})
    with pytest.raises(CommandError, match="was deleted while the job ran"):
        pod.preempted()
    with pytest.raises(CommandError, match="deleted by someone else"):
        job(pod)
    assert cloud.changes() == ["create"]
    assert capsys.readouterr().err.endswith("no longer exists, and does not bill.\n")


def test_max_hours_ends_the_wait_for_capacity(cloud, clock):
    pod = tpu(spot=True, max_hours=0.1)
    pod.hosts()
    cloud.set_state("pod", "PREEMPTED")
    cloud.fail("create", NO_CAPACITY)
    with pytest.raises(CommandError, match="--max-hours ran out"):
        job(pod)
    assert clock.slept <= 360
    assert not cloud["nodes"]


def test_max_hours_deletes_only_when_it_runs_out_and_only_with_create(cloud, clock):
    job(tpu(max_hours=1))
    borrowed, created = tpu(None, max_hours=1), tpu(max_hours=1)
    borrowed.hosts()
    created.hosts()
    clock.sleep(3600)
    borrowed.release()
    assert cloud["nodes"]
    created.release()
    assert not cloud["nodes"]


def test_a_preview_changes_nothing(cloud):
    job(tpu(spot=True))
    cloud.set_state("pod", "PREEMPTED")
    cloud.set(calls=[])
    pod = tpu("v5e-16", delete_after=True)
    (deletion, creation, _), hosts = pod.preview()
    pod.release()
    assert deletion == DELETION.strip()
    assert creation.startswith("gcloud compute tpus tpu-vm create pod --accelerator-type=v5litepod")
    assert len(hosts) == 4
    assert cloud["calls"] == cloud.calls("describe")


def test_nothing_is_created_without_a_place_for_the_token(cloud):
    (cloud.folder / "state").write_text("a file in the way")
    with pytest.raises(CommandError, match="Set XDG_STATE_HOME"):
        job(tpu())
    assert not cloud.changes()


def test_max_hours_must_be_a_number():
    with pytest.raises(CommandError, match="must be above 0"):
        Options(["true"], max_hours=float("nan"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"create": "v9-8"}, "not a known TPU type"),
        ({"create": None, "spot": True}, "--spot describes a TPU to create"),
        ({"create": None, "runtime_version": "x"}, "--runtime-version describes"),
        ({"create": None, "delete_after": True}, "there is no TPU pod"),
        ({"create": None, "internal_ips": True}, "--internal-ips describes"),
        ({"create": None, "compute_engine": True}, "--compute-engine describes"),
        ({"compute_engine": True}, "is for v5p, v6e, 7x, not for a v5e-8"),
        ({"spot": True, "flex_start": True}, "only one of"),
        ({"create": "v4-16", "flex_start": True}, "v5e and later"),
        ({"flex_start": True, "max_hours": 169}, "168 hours at most"),
        ({"runtime_version": "x y"}, "versions list"),
    ],
)
def test_bad_options(cloud, options, message):
    with pytest.raises(CommandError, match=message):
        job(tpu(**options))
    assert not cloud["nodes"]
