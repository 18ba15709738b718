"""Finding and reaching machines that exist already."""

import shutil
import subprocess

import pytest

from launcher.stand_in_cloud import NO_API, NO_LOGIN, NO_SERVICE, PROJECT, WHERE, ZONE, Clock, Cloud
from podling_host.base.errors import CommandError
from podling_host.launcher.cloud import cluster, gcloud, instances, logins
from podling_host.storage import gcs

pytestmark = pytest.mark.long


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    monkeypatch.setattr(gcloud, "time", Clock())
    # gcloud does not quote the paths in the ssh commands that it prints for a TPU.
    with Cloud(tmp_path / "Zoë's home", monkeypatch) as cloud:
        yield cloud


def tpu(name="pod", **options):
    return cluster(name, None, None, **options)


def run(host, command, text=""):
    return subprocess.run([*host.shell, command], input=text, capture_output=True, text=True)


def places(hosts):
    return [(host.name, host.address) for host in hosts]


def test_a_slices_workers_come_in_order_and_carry_streams_and_status(cloud, capsys):
    cloud.add_tpu("pod", "v5litepod-16")
    pod = tpu()
    hosts = pod.hosts()
    assert places(hosts) == [(f"pod-{i}", f"127.0.0.{i + 2}") for i in range(4)]
    for host in hosts:
        done = run(host, """printf '%s|%s|' "$HOME" 'a  $b'; cat; exit 7""", "in")
        assert (done.stdout, done.returncode) == (f"{cloud.home(host.address)}|a  $b|in", 7)
    assert len([call for call in cloud.calls("ssh") if "--dry-run" not in call]) == 1
    assert not pod.preempted()
    pod.release()
    pod.release()
    bill = f"still bills. To delete it:\n  gcloud compute tpus tpu-vm delete pod {WHERE}\n"
    assert capsys.readouterr().err.count(bill) == 1
    assert not cloud.changes()


def test_only_the_primary_network_of_a_slice_counts(cloud):
    cloud.add_tpu("pod", "v3-32", networkConfigs=[{}, {}])
    assert places(tpu().hosts()) == [("pod-0", "127.0.0.2"), ("pod-1", "127.0.0.4")]


def test_a_queued_tpu_is_deleted_through_its_request(cloud, capsys):
    cloud.add_tpu("pod", "v2-8", queuedResource="projects/42/locations/z/queuedResources/wish")
    tpu().release()
    assert f"tpus queued-resources delete wish --force {WHERE}" in capsys.readouterr().err


@pytest.mark.parametrize("add", ["tpu", "instance"])
@pytest.mark.parametrize("is_inside", [False, True])
def test_hosts_with_no_external_address_are_reached_through_iap_or_from_inside(
    cloud, add, is_inside
):
    if add == "tpu":
        cloud.add_tpu("pod", "v4-16", public=False)
    else:
        cloud.add_instance("pod", public=False)
    cloud.set(is_inside=is_inside, iap_is_allowed=not is_inside)
    if is_inside:
        (cloud.folder / "product_name").write_text("Google Compute Engine\n")
    hosts = tpu().hosts()
    assert [run(host, "pwd").stdout for host in hosts] == [
        f"{cloud.home(host.address)}\n" for host in hosts
    ]
    assert len(cloud.calls("ssh")) == 2


def test_if_neither_way_reaches_them_it_says_what_iap_needs(cloud, monkeypatch):
    monkeypatch.setattr(logins, "_BOOT_SECONDS", 0)
    cloud.add_tpu("pod", "v2-8", public=False)
    cloud.set(iap_is_allowed=False)
    with pytest.raises(CommandError, match=r"port 22 from 35\.235\.240\.0/20"):
        tpu().hosts()
    cloud.set(is_inside=True)  # as on a VPN
    assert tpu().hosts()


def test_a_changed_host_key_is_refused(cloud):
    cloud.add_tpu("pod", "v2-8")
    (host,) = tpu().hosts()
    cloud.set(host_keys={host.address: "another"})
    assert run(host, "true").returncode == 255
    with pytest.raises(
        CommandError, match=r"(?s)Host key verification.*google_compute_known_hosts"
    ):
        tpu().hosts()


@pytest.mark.skipif(not shutil.which("ssh"), reason="needs OpenSSH's client")
@pytest.mark.parametrize(("known", "checking"), [("yes", "true"), ("no", "accept-new")])
def test_openssh_reads_the_options_as_meant(cloud, monkeypatch, known, checking):
    cloud.add_instance("vm", public=False)
    real = gcloud.Gcloud.run
    monkeypatch.setattr(
        gcloud.Gcloud, "run", lambda *a, **k: real(*a, **k).replace("ing=yes", f"ing={known}")
    )
    (host,) = tpu("vm").hosts()
    # -G only prints the configuration. The apostrophe is beyond OpenSSH's own parser.
    options = [word.replace("'s", "") for word in host.shell[1:]]
    ssh = shutil.which("ssh", path=cloud["host_variables"]["PATH"])
    shown = subprocess.run([ssh, "-G", "-F/dev/null", *options], capture_output=True, text=True)
    assert {
        f"stricthostkeychecking {checking}",
        "hostkeyalias compute.7002",
        "batchmode yes",
        "requesttty false",
        "user student",
        "proxycommand /usr/bin/python3 -S /sdk/lib/gcloud.py compute start-iap-tunnel 'vm' '%p' "
        "--listen-on-stdin",
    } <= set(shown.stdout.splitlines()), shown.stderr


def test_an_instance_is_found_without_the_tpu_api(cloud, capsys):
    cloud.add_instance("vm")
    cloud.fail("tpu-vm", NO_API)
    pod = tpu("vm")
    (host,) = pod.hosts()
    assert run(host, "pwd").stdout == f"{cloud.home('127.0.0.2')}\n"
    pod.release()
    assert f"gcloud compute instances delete vm {WHERE}" in capsys.readouterr().err
    with pytest.raises(CommandError, match=r"(?s)Found no TPU.*gcloud services enable"):
        tpu("other").hosts()


@pytest.mark.parametrize("place", [f"zones/{ZONE}", "regions/europe-west4"])
def test_a_groups_instances_come_in_order(cloud, capsys, place):
    names = ["pod-10", "pod-9", "pod-1"]
    for name in names:
        cloud.add_instance(name)
    cloud.set(groups={"pod": {"place": place, "members": names}})
    pod = tpu()
    hosts = pod.hosts()
    assert places(hosts) == [
        ("pod-1", "127.0.0.4"),
        ("pod-9", "127.0.0.3"),
        ("pod-10", "127.0.0.2"),
    ]
    assert [run(host, "pwd").stdout for host in hosts] == [
        f"{cloud.home(host.address)}\n" for host in hosts
    ]
    pod.release()
    flag = "--" + place.replace("s/", "=")
    assert f"instance-groups managed delete pod {flag} --project" in capsys.readouterr().err

    with cloud.edit() as state:
        for number, name in enumerate(names):
            item = {"key": "agent-worker-number", "value": str(number)}
            state["instances"][name]["metadata"]["items"] = [item]
    assert [host.name for host in tpu().preview()[1]] == names


def test_a_group_that_lacks_an_instance_is_not_used(cloud):
    cloud.add_instance("pod-a")
    cloud.set(groups={"pod": {"place": f"zones/{ZONE}", "members": ["pod-a", "pod-b"]}})
    assert "has only 1 of its instances" in tpu().preview()[0][0]
    with pytest.raises(CommandError, match="--max-hours ran out"):
        tpu(max_hours=0.005).hosts()
    assert not cloud.calls("ssh")


def test_named_instances_keep_their_order(cloud):
    cloud.add_instance("a")
    cloud.add_instance("b")
    hosts = instances(["b", "a"], ZONE, PROJECT).hosts()
    assert places(hosts) == [("b", "127.0.0.3"), ("a", "127.0.0.2")]
    with pytest.raises(CommandError, match="no instance named c "):
        instances(["a", "c"], ZONE, PROJECT).hosts()


def test_it_waits_for_a_tpu_that_is_starting_and_for_a_service_that_is_busy(cloud):
    cloud.add_tpu("pod", "v2-8")
    cloud.set(next_states=["CREATING", "READY UNHEALTHY_MAINTENANCE", "READY"])
    cloud.fail("describe", NO_SERVICE, times=2)
    cloud.fail("ssh", "[/usr/bin/ssh] exited with return code [255].", times=2)
    assert len(tpu().hosts()) == 1


@pytest.mark.parametrize(
    ("state", "remedy", "bill"),
    [
        ("STOPPED", f"tpu-vm start pod {WHERE}", "does not bill"),
        ("PREEMPTED", "make another with --create", "does not bill, but holds quota"),
    ],
)
def test_a_tpu_that_is_not_ready(cloud, capsys, state, remedy, bill):
    cloud.add_tpu("pod", "v2-8", state=state)
    pod = tpu()
    with pytest.raises(CommandError, match=f"is {state}, not READY.*{remedy}"):
        pod.hosts()
    pod.release()
    assert bill in capsys.readouterr().err
    assert not cloud.changes()


def test_each_missing_thing_says_what_to_do(cloud, monkeypatch):
    def refused(message, *arguments):
        with pytest.raises(CommandError, match=message):
            cluster(*arguments).hosts()

    cloud.add_instance("vm", status="TERMINATED")
    cloud.add_tpu("pod", "v2-8")
    refused(f"instances start vm {WHERE}", "vm", None, None)
    refused("no TPU, instance or .* named pod in us-east1-d.*--create", "pod", "us-east1-d", None)
    refused(r"Check the project \(a b; \$\(c\)\)", "pod", ZONE, "a b; $(c)")
    refused("must be a zone such as", "pod", "europe-west4", None)
    cloud.set(unreachable=["127.0.0.3"])
    refused("firewall must let this machine reach port 22", "pod", None, None)
    cloud.set(config={"core": {}})
    refused("gcloud config set project", "pod", ZONE, None)
    refused("gcloud config set compute/zone", "pod", None, PROJECT)
    cloud.fail("compute", NO_LOGIN)
    refused("Log in with `gcloud auth login`", "pod", ZONE, PROJECT)
    monkeypatch.setenv("PATH", str(cloud.folder))
    refused("not on PATH. Install the Google Cloud CLI", "pod", ZONE, PROJECT)


@pytest.mark.parametrize(
    ("machine", "check"), [("Laptop", "false"), ("Google Compute Engine", None)]
)
def test_gcloud_may_look_for_a_metadata_server_only_on_a_google_vm(
    cloud, monkeypatch, tmp_path, machine, check
):
    (tmp_path / "product_name").write_text(f"{machine}\n")
    monkeypatch.setattr(gcs, "PRODUCT_NAME", tmp_path / "product_name")
    monkeypatch.setattr(gcs.tpu, "chips", lambda: [])
    monkeypatch.delenv("CLOUDSDK_CORE_CHECK_GCE_METADATA")
    cloud.add_tpu("pod", "v2-8")
    tpu().hosts()
    assert set(cloud["metadata_checks"]) == {check}


def test_a_tpu_host_knows_its_own_zone(cloud, monkeypatch):
    cloud.set(config={"core": {"project": PROJECT}})
    monkeypatch.setattr(gcloud.tpu_host, "metadata", lambda: {"ZONE": ZONE})
    assert str(tpu()) == f"TPU pod in {ZONE} of project {PROJECT}"


@pytest.mark.parametrize(
    "name", ["", "--help", "a b", "a;b", "$(a)", "me@pod", "p/q", "pod\n", "é"]
)
def test_what_is_no_name_never_reaches_gcloud(cloud, name):
    with pytest.raises(CommandError, match="must be a name"):
        tpu(name)
    assert not cloud["calls"]
