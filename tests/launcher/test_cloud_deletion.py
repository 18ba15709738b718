"""A TPU's end does not depend on its launcher, and what is said of it is true."""

import time

import pytest

from launcher.google_stand_in import ACCOUNT
from launcher.stand_in_cloud import PROJECT, ZONE, Clock, Cloud, job
from podling_host.base.errors import CommandError
from podling_host.launcher import running
from podling_host.launcher.cloud import cluster, deletion_timer, gcloud, machines

pytestmark = pytest.mark.long

FIRST, SECOND = "127.0.0.2", "127.0.0.3"


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    monkeypatch.setattr(gcloud, "time", Clock())
    with Cloud(tmp_path, monkeypatch) as cloud:
        yield cloud


def tpu(create="v2-8", **options):
    return cluster("pod", ZONE, PROJECT, create, **options)


def lose_launcher(pod):
    pod.hosts()
    pod._owner.unlock()


class HostClock:
    """Stands in for the timer's `time`, and ends its watch after so many minutes."""

    def __init__(self, minutes):
        self._start, self._passed, self._most = time.time(), 0, 60 * minutes

    def time(self):
        return self._start + self._passed

    def monotonic(self):
        return self._passed

    def sleep(self, _):
        self._passed += 60
        if self._passed > self._most:
            raise TimeoutError


@pytest.fixture
def wait(cloud, monkeypatch):
    """Runs a host's timer for so many minutes from now, with no launcher."""

    def wait(minutes, address=FIRST, has_booted=False):
        home = cloud.home(address) / "root"
        with monkeypatch.context() as host:
            for name, value in {**cloud["host_variables"], "HOME": str(home)}.items():
                host.setenv(name, value)
            host.setattr(deletion_timer, "time", HostClock(minutes))
            with pytest.raises(TimeoutError):
                deletion_timer.watch(next(home.rglob("plan.json")), has_booted)
        return cloud.resources()

    return wait


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, {}),
        ({"queued": True}, {}),
        ({"create": "tpu7x-8"}, {}),
        ({"create": "tpu7x-16", "spot": True}, {"templates": 1, "policies": 1}),
    ],
)
def test_it_deletes_itself_once_the_job_has_had_time_to_save(cloud, capsys, wait, options, left):
    lose_launcher(tpu(**options, max_hours=2))
    end = machines.utc(cloud.plan(FIRST)["deadline"])
    assert f"no launcher to end. It deletes itself at {end}." in capsys.readouterr().err
    made = cloud.resources()
    assert wait(120 + running.GRACE / 60) == made
    assert wait(125) == left


def test_a_job_that_ends_in_time_keeps_its_disks(cloud, capsys, wait):
    job(tpu("v4-16", max_hours=1))
    assert "still bills. To delete it" in capsys.readouterr().err
    assert wait(90)
    assert wait(90, SECOND)


def test_with_delete_after_only_the_first_host_deletes_it_when_it_is_idle(cloud, wait):
    tpu("v4-16", delete_after=True).hosts()
    assert wait(60, SECOND)
    assert wait(9)
    assert wait(29, has_booted=True)  # the launcher may be waiting for the other hosts
    assert not wait(11)


def test_one_that_no_launcher_ever_reaches_deletes_itself(cloud, wait):
    cloud.set(runs_startup_scripts=True)
    cloud.fail("ssh", "Permission denied (publickey).")
    with pytest.raises(CommandError):
        tpu(queued=True, delete_after=True).hosts()  # and the launcher is lost
    assert not wait(31, has_booted=True)


def test_a_later_run_replaces_the_timer_also_across_a_reboot(cloud, capsys, wait):
    lose_launcher(tpu("v4-16", max_hours=1))
    lose_launcher(tpu("v4-16", max_hours=3))
    cloud.boot(SECOND)
    assert wait(170)
    assert wait(170, SECOND)
    capsys.readouterr()
    job(tpu(None))
    end = machines.utc(cloud.plan(FIRST)["deadline"])
    assert capsys.readouterr().err.count(f"It deletes itself at {end}.") == 2
    job(tpu("v4-16"))
    assert "deletes itself" not in capsys.readouterr().err
    assert wait(300)


def test_the_timer_spares_a_tpu_that_has_lost_its_label(cloud, wait):
    lose_launcher(tpu(max_hours=0.1))
    with cloud.edit() as state:
        state["nodes"]["pod"]["labels"]["podling-owner"] = "acolleaguestoken"
    assert wait(15)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"denied": ["tpu.nodes.delete"]}, {}, f"(?s)'tpu.nodes.delete'.*tpu.admin.*:{ACCOUNT}$"),
        ({"denied": ["tpu.nodes.get"]}, {}, "'tpu.nodes.get' denied"),
        ({"has_service_account": False}, {}, "has no service account"),
        (
            {"denied": ["compute.instanceGroupManagers.delete"]},
            {"create": "tpu7x-16", "spot": True},
            "(?s)instanceGroupManagers.delete.*instanceAdmin",
        ),
    ],
)
def test_if_nothing_can_delete_it_the_job_never_starts(cloud, capsys, state, options, message):
    cloud.set(**state)
    with pytest.raises(CommandError, match=message):
        job(tpu(**options, max_hours=2))
    assert not cloud.resources()
    assert "deletes itself" not in capsys.readouterr().err


@pytest.mark.parametrize("lack", ["scope", "sudo"])
def test_a_reused_tpu_that_cannot_delete_itself_is_refused_but_keeps_its_disks(cloud, lack):
    job(tpu())
    if lack == "scope":
        cloud.set(scopes="https://www.googleapis.com/auth/devstorage.read_only")
    else:
        (cloud.home(FIRST) / "no-sudo").touch()
    with pytest.raises(CommandError, match=f"job was not started.* needs (the )?{lack}"):
        job(tpu(max_hours=2))
    assert cloud["nodes"]


@pytest.mark.parametrize("create", ["tpu7x-8", "tpu7x-16"])
def test_the_clouds_own_limit_needs_no_permission(cloud, capsys, create):
    cloud.set(has_service_account=False)
    job(tpu(create, max_hours=2))
    for instance in cloud["instances"].values():
        scheduling = instance["scheduling"]
        assert scheduling["instanceTerminationAction"] == "DELETE"
        assert 7200 + running.GRACE < int(scheduling["maxRunDuration"]["seconds"]) < 7500
    said = capsys.readouterr().err
    assert "still bills. Google deletes it at 20" in said
    assert "deletes itself" not in said
    job(tpu(create, max_hours=3))
    assert "a limit that cannot be moved" in capsys.readouterr().err
    with pytest.raises(CommandError, match="job was not started"):
        job(tpu(create, max_hours=1))
