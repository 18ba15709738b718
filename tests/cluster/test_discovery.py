"""Hosts find each other from what GKE, Compute Engine and Slurm tell them."""

import math
import os

import pytest

from podling.dry_run import targets
from podling_host.cluster import discovery, slurm, tpu_host, tpu_types
from podling_host.cluster.discovery import Pod, pod
from support.tpu_host import cloud_tpu, fake_tpu_host

FOUR = tuple(f"10.0.0.{n}" for n in range(4))
STEP = {"SLURM_JOB_ID": "81", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n[09-10]"}


@pytest.fixture
def host(tmp_path):
    with fake_tpu_host(tmp_path) as stand_in:
        yield stand_in


@pytest.mark.parametrize(
    ("name", "chips", "hosts", "devices", "topology", "gib", "teraflops"),
    [
        ("v2-8", 4, 1, 8, None, 8, 23),
        ("v3-32", 16, 4, 32, None, 16, 61.5),
        ("v4-16", 8, 2, 8, "v4:2x2x2", 32, 275),
        ("v5e-8", 8, 1, 8, "v5e:2x4", 16, 197),
        ("v5litepod-16", 16, 4, 16, "v5e:4x4", 16, 197),
        ("v5p-8", 4, 1, 4, "v5:2x2x1", 95, 459),
        ("v6e-1", 1, 1, 1, "v6e:1x1", 32, 918),
        ("tpu7x-8", 4, 1, 8, "tpu7x:2x2x1", 96, 1153.5),
        ("tpu7x-128", 64, 16, 128, "tpu7x:4x4x4", 96, 1153.5),
    ],
)
def test_types(name, chips, hosts, devices, topology, gib, teraflops):
    tpu = tpu_types.parse(name)
    assert (tpu.chips, tpu.hosts, tpu.devices, tpu.topology) == (chips, hosts, devices, topology)
    target = targets.parse(name)
    assert (target.memory_bytes, target.rates.flops) == (gib * 2**30, teraflops * 1e12)
    assert tpu.accelerator_type == name.replace("v5e", "v5litepod")


def test_an_unknown_type_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'v5e-3' is not a known.* v5e-1, -4, -8, -16"):
        tpu_types.parse("v5e-3")


def test_the_hosts_of_every_type_tile_its_grid():
    for tpu in tpu_types.TYPES.values():
        assert math.prod(tpu.host_grid) == tpu.hosts
        if tpu.devices <= 256:
            found = {(*it["coords"], it["core_on_chip"]) for it in tpu_types.device_attributes(tpu)}
            assert len(found) == tpu.devices == tpu.hosts * tpu.devices_per_host
            assert [max(axis) + 1 for axis in zip(*found, strict=True)][:3] == list(tpu.chip_grid)
    second = tpu_types.device_attributes(tpu_types.parse("v5e-16"))[4:8]
    assert [it["coords"] for it in second] == [[2, 0, 0], [3, 0, 0], [2, 1, 0], [3, 1, 0]]


def test_without_chips_the_metadata_server_is_not_asked(host):
    host.attributes = cloud_tpu("v3-32", 4, 2)
    assert (pod().addresses, pod().index, pod().port) == (("localhost",), 0, 12355)
    assert not host.requests


@pytest.mark.parametrize("variables", [{"TPU_SKIP_MDS_QUERY": "0"}, {"PJRT_DEVICE": "CPU"}])
def test_nor_is_it_when_told_not_to_or_for_another_device(host, variables):
    host.has("v3", 4, cloud_tpu("v3-32", 4, 2), **variables)
    assert pod().addresses == ("localhost",)
    assert not host.requests


def test_a_cloud_tpu_slice_is_asked_for_once_and_through_no_proxy(tmp_path):
    with fake_tpu_host(tmp_path / "proxy") as proxy:
        proxy_address = os.environ["GCE_METADATA_HOST"]
        with fake_tpu_host(tmp_path / "inner") as inner:
            inner.has("v3", 4, cloud_tpu("v3-32", 4, 2), http_proxy=f"http://{proxy_address}")
            assert pod() == pod() == Pod(FOUR, 2, 12355, "the metadata server")
    assert (len(inner.requests), proxy.requests) == (2, [])


@pytest.mark.parametrize("key", ["worker-id", "agent-worker-number"])
def test_a_compute_engine_group_lists_bare_names(host, key):
    host.has("v6e", 4, {key: "1", "worker-network-endpoints": "g-a.internal,g-b.internal\n"})
    assert (pod().addresses, pod().index) == (("g-a.internal", "g-b.internal"), 1)


@pytest.mark.parametrize("attributes", [{}, cloud_tpu("v6e-4", 1, 0)])
def test_a_single_instance(host, attributes):
    host.has("v6e", 4, attributes)
    assert (pod().addresses, pod().index) == (("localhost",), 0)


def test_a_busy_server_is_asked_again(host, monkeypatch):
    monkeypatch.setattr(tpu_host, "_SECONDS_BETWEEN", 0)
    host.has("v3", 4, cloud_tpu("v3-32", 4, 1)).faults = [503, 429]
    assert pod().index == 1


def test_a_silent_server_gets_one_warning_with_the_remedy(host, monkeypatch):
    monkeypatch.setattr(tpu_host, "_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(tpu_host, "_SECONDS_TO_ANSWER", 0.05)
    host.has("v3", 4).faults = ["silence"] * 3
    with pytest.warns(UserWarning, match="does not answer.*TPU_WORKER_HOSTNAMES") as caught:
        assert pod().addresses == pod().addresses == ("localhost",)
    assert len(caught) == 1


def test_the_launcher_comes_before_gke_and_gke_before_the_server(host):
    host.has("v3", 4, cloud_tpu("v3-32", 4, 2), TPU_WORKER_HOSTNAMES="j-0.s,j-1.s", **STEP)
    os.environ.update(TPU_WORKER_ID="1", MASTER_PORT="5000")
    assert pod() == Pod(("j-0.s", "j-1.s"), 1, 5000, "TPU_WORKER_HOSTNAMES")
    os.environ["CLOUD_TPU_TASK_ID"] = "0"
    assert pod().index == 0
    os.environ.update(PODLING_HOSTS="a, b,c", PODLING_HOST_INDEX="2", PODLING_PORT="6000")
    assert pod() == Pod(("a", "b", "c"), 2, 6000, "PODLING_HOSTS")
    assert not host.requests


@pytest.mark.parametrize(
    "variables",
    [
        {"TPU_HOST_BOUNDS": "1,1,1"},
        {"TPU_PROCESS_BOUNDS": "2,2,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1"},
    ],
)
def test_bounds_can_keep_a_job_to_one_host_of_a_pod(host, variables):
    host.has("v3", 4, cloud_tpu("v3-32", 4, 2), **variables)
    assert pod().addresses == ("localhost",)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"PODLING_HOSTS": "a,b"}, "PODLING_HOST_INDEX does not say which"),
        ({"PODLING_HOSTS": "a,b", "PODLING_HOST_INDEX": "2"}, "from 0 to 1"),
        ({"PODLING_PORT": "70000"}, "PODLING_PORT is '70000'"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "names 2 hosts, but this one's worker id is ''"),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "-1"}, "worker id is '-1'"),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, "MEGASCALE_SLICE_ID must be"),
        *(
            ({"SLURM_STEP_NODELIST": text}, "must be a list such as")
            for text in ("a[1-", "a[3-1]", "a[x]", "a,,b", "a[1-99999999999]", "a[1-999][1-999]")
        ),
    ],
)
def test_bad_variables(host, variables, expected):
    os.environ.update(variables)
    with pytest.raises(RuntimeError, match=expected):
        pod()


def test_slurm_host_lists():
    assert slurm.expand("a[08-10,3],b,r[1-2]n[0,5].x") == (
        *("a08", "a09", "a10", "a3", "b"),
        *("r1n0.x", "r1n5.x", "r2n0.x", "r2n5.x"),
    )


def test_an_srun_step_with_a_task_on_each_node(host):
    os.environ.update(STEP, SLURM_NODEID="1", SLURM_STEP_NUM_TASKS="2")
    first = pod()
    assert (first.addresses, first.index) == (("n09", "n10"), 1)
    assert discovery.slurm_process() is None
    os.environ["SLURM_STEP_ID"] = "1"
    assert 1024 < pod().port != first.port


@pytest.mark.parametrize(
    "step", [{}, STEP | {"SLURM_STEP_ID": "4294967290"}, STEP | {"SLURM_PTY_PORT": "4000"}]
)
def test_a_batch_script_or_an_interactive_shell_is_one_host(host, step):
    os.environ.update(step, SLURM_JOB_NODELIST="n[1-4]", SLURM_NTASKS="8", SLURM_NODEID="0")
    assert (pod().addresses, discovery.slurm_process()) == (("localhost",), None)


def test_several_tasks_on_a_node_count_as_under_torchrun(host):
    os.environ.update(STEP, SLURM_NODEID="1", SLURM_LOCALID="2", SLURM_STEP_NUM_TASKS="8")
    os.environ.update(SLURM_STEP_TASKS_PER_NODE="4(x2)", SLURM_PROCID="5")
    assert discovery.slurm_process() == (6, 8, 2, 4)
    os.environ["SLURM_STEP_TASKS_PER_NODE"] = "5,3"
    with pytest.raises(RuntimeError, match=r"unevenly.*--ntasks-per-node"):
        discovery.slurm_process()
    os.environ["PODLING_HOSTS"] = "localhost"  # the tasks are to run independently
    assert (pod().addresses, discovery.slurm_process()) == (("localhost",), None)
