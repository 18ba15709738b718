"""Each way to get a TPU: nodes, queued resources, instances and instance groups."""

import gc
import pickle
import shlex

import pytest

from launcher.stand_in_cloud import NO_CAPACITY, NO_SERVICE, PROJECT, ZONE, Clock, Cloud, job
from podling_host.base.errors import CommandError
from podling_host.launcher.cloud import cluster, existing, gcloud

pytestmark = pytest.mark.long

QUEUED = {"create": "v4-16", "queued": True}
INSTANCE = {"create": "tpu7x-8"}
GROUP = {"create": "tpu7x-16"}
KINDS = pytest.mark.parametrize("kind", [QUEUED, INSTANCE, GROUP], ids=["queued", "vm", "group"])


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    monkeypatch.setattr(gcloud, "time", Clock())
    # A comma would end the startup script's path.
    with Cloud(tmp_path / "a,b", monkeypatch) as cloud:
        yield cloud


def tpu(name="pod", zone=ZONE, **options):
    return cluster(name, zone, PROJECT, **options)


@pytest.mark.parametrize(
    ("options", "hosts", "made"),
    [
        (QUEUED, 2, {"queuedResources": 1, "nodes": 1}),
        ({"create": "v5e-8", "flex_start": True}, 1, {"queuedResources": 1, "nodes": 1}),
        (INSTANCE, 1, {"instances": 1}),
        (INSTANCE | {"flex_start": True, "max_hours": 0.1}, 1, {"instances": 1}),
        ({"create": "v6e-8", "reservation": "ours", "max_hours": 1}, 1, {"instances": 1}),
        (GROUP | {"flex_start": True}, 2, {"instances": 2, "groups": 1}),
        ({"create": "v6e-16", "compute_engine": True}, 4, {"instances": 4, "groups": 1}),
        ({"create": "v5p-16", "reservation": "ours", "max_hours": 1}, 2, {"instances": 2}),
    ],
)
def test_it_is_made_waited_for_and_deleted_with_all_its_parts(cloud, options, hosts, made):
    cloud.set(looks_until_granted=2)
    pod = tpu(**options, delete_after=True)
    assert len(pod.hosts()) == hosts
    assert made.items() <= cloud.resources().items()
    pod.release()
    assert not cloud.resources()


@KINDS
def test_a_kept_one_is_reused_and_its_bill_names_all_that_deletes_it(cloud, capsys, kind):
    assert job(tpu(**kind)) == job(tpu(**kind)) == job(tpu())
    with pytest.raises(CommandError, match="with other options"):
        job(tpu(create="v2-8"))
    for command in capsys.readouterr().err.rpartition("To delete it:\n")[2].splitlines():
        gcloud.Gcloud(PROJECT, ZONE).run(shlex.split(command))
    assert not cloud.resources()


@KINDS
def test_only_the_machine_that_made_it_deletes_it(cloud, monkeypatch, kind):
    job(tpu(**kind))
    made = cloud.resources()
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("XDG_STATE_HOME", str(cloud.folder / "a colleague's"))
        with pytest.raises(CommandError, match="Podling did not create it"):
            job(tpu(**kind, delete_after=True))
    assert cloud.resources() == made
    job(tpu(delete_after=True))
    assert not cloud.resources()


@KINDS
def test_a_preempted_one_is_made_again_and_a_stored_cluster_deletes_that(cloud, kind):
    stored = pickle.dumps(pod := tpu(**kind, spot=True, delete_after=True))
    old = pod.hosts()
    assert not pod.preempted()
    cloud.preempt("pod")
    assert pod.preempted()
    cloud.fail("create", NO_CAPACITY, times=1)
    assert pod.hosts()[0].address != old[0].address
    del pod  # as when the launcher is killed
    gc.collect()
    pickle.loads(stored).release()
    assert not cloud.resources()


def test_a_spot_instance_that_the_user_deletes_is_not_taken_for_preempted(cloud):
    pod = tpu(**INSTANCE, spot=True)
    pod.hosts()
    place = gcloud.Gcloud(PROJECT, ZONE)
    place.run(place.command("instances", "delete", "pod"))
    with pytest.raises(CommandError, match="was deleted while the job ran"):
        pod.preempted()


@KINDS
def test_a_preview_shows_the_commands_and_changes_nothing(cloud, kind):
    (*commands, _), hosts = tpu(**kind).preview()
    assert len(commands) == (3 if kind is GROUP else 1)
    assert all(" create " in command for command in commands)
    assert len(hosts) == (1 if kind is INSTANCE else 2)
    assert cloud["calls"] == cloud.calls("describe")
    assert not (cloud.folder / "state").exists()


@pytest.mark.parametrize("kind", [QUEUED, GROUP | {"queued": True}])
def test_a_request_that_is_not_granted_in_time_is_withdrawn(cloud, kind):
    cloud.set(looks_until_granted=1000)
    with pytest.raises(CommandError, match="--max-hours ran out"):
        job(tpu(**kind, max_hours=0.005))
    assert not cloud.resources()


def test_a_long_break_in_the_network_does_not_end_a_wait(cloud):
    pod = tpu(**QUEUED)
    hosts = pod.hosts()
    cloud.fail("describe", NO_SERVICE, times=12)
    assert pod.hosts() == hosts


def test_a_group_with_no_capacity_says_so_and_leaves_nothing(cloud, monkeypatch):
    monkeypatch.setattr(existing, "CHANGE_SECONDS", 0)
    cloud.set(looks_until_granted=1000)
    with pytest.raises(CommandError, match="Waiting for resources"):
        job(tpu(**GROUP))
    assert not cloud.resources()


def test_an_old_gcloud_leaves_no_template_behind(cloud, capsys):
    cloud.fail("managed create", "unrecognized arguments: --target-size-policy-mode=bulk")
    with pytest.raises(CommandError, match="gcloud components update"):
        job(tpu(**GROUP))
    assert not cloud.resources()
    assert capsys.readouterr().err.endswith("no TPU was created, and nothing bills.\n")


def test_a_failed_request_ends_a_first_try_but_not_a_running_job(cloud):
    cloud.set(failed_requests=["You have reached IN_USE_ADDRESSES limit."])
    with pytest.raises(CommandError, match=r"FAILED.*Add --internal-ips"):
        job(tpu(**QUEUED))
    assert not cloud.resources()
    pod = tpu(**QUEUED, spot=True)
    pod.hosts()
    cloud.preempt("pod")
    cloud.set(failed_requests=["An internal error has occurred."])
    assert pod.hosts()


def test_a_flex_start_instance_whose_wait_runs_out_is_asked_for_again(cloud):
    cloud.set(looks_until_granted=2, failed_requests=["ZONE_RESOURCE_POOL_EXHAUSTED"])
    assert tpu(**INSTANCE, flex_start=True).hosts()
    assert cloud.changes() == ["create", "create"]


@pytest.mark.parametrize("kind", [{"create": "v4-16"}, QUEUED, GROUP])
def test_a_slice_that_outnumbers_the_addresses_needs_internal_ips(cloud, kind):
    cloud.set(address_quota=1)
    with pytest.raises(CommandError, match=r"leaves 1 in europe-west4\. Add --internal-ips"):
        job(tpu(**kind))
    assert not cloud.changes()
    hosts = job(tpu(**kind, internal_ips=True, max_hours=1))
    assert [host.shell.count("ProxyUseFdpass=no") for host in hosts] == [1, 1]
    assert "127.9." not in str((cloud["nodes"], cloud["instances"]))


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({}, INSTANCE | {"zone": "us-east1-d"}, "us-east1-d has no tpu7x-standard-4t"),
        ({}, INSTANCE | {"name": "My_Pod"}, "lowercase letters"),
        ({"components": []}, {"create": "v5e-8", "flex_start": True}, "install alpha"),
        ({"components": []}, {"create": "v5e-8", "internal_ips": True}, "install alpha"),
        (
            {"routers": [], "subnet": {"network": "default"}},
            INSTANCE | {"internal_ips": True},
            "--enable-private-ip-google-access",
        ),
    ],
)
def test_what_would_fail_later_is_refused_first(cloud, state, options, message):
    cloud.set(**state)
    with pytest.raises(CommandError, match=message):
        job(tpu(**options))
    assert not cloud.changes()
