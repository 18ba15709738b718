"""What each process tells libtpu. No libtpu is loaded here."""

import os
from unittest import mock

import pytest

from podling.runtime import plugins
from podling_host.cluster import discovery, tpu
from support.tpu_host import cloud_tpu, fake_tpu_host

GKE = {"TPU_SKIP_MDS_QUERY": "true", "TPU_WORKER_HOSTNAMES": "a,b,c,d"}
KAGGLE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_PROCESS_ADDRESSES": "local",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
    "CLOUD_TPU_TASK_ID": "0",
}
ORDER = (
    *("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS", "CLOUD_TPU_TASK_ID"),
    *("TPU_VISIBLE_CHIPS", "TPU_PROCESS_PORT", "TPU_PROCESS_ADDRESSES"),
)


@pytest.fixture
def host(tmp_path):
    with fake_tpu_host(tmp_path) as stand_in:
        yield stand_in


def told(*arguments, **options):
    """The variables in ORDER. Preparing twice changes nothing, and neither moves the host."""
    before = discovery.pod()
    with mock.patch.dict(os.environ):
        tpu.prepare(*arguments, **options)
        first = dict(os.environ)
        tpu.prepare(*arguments, **options)
        assert os.environ == first
        assert options or discovery.pod() == before
        return tuple(map(os.environ.get, ORDER))


def peers(hosts, each):
    return ",".join(f"{host}:{8476 + n}" for host in hosts for n in range(each))


@pytest.mark.parametrize(
    ("generation", "chips", "devices", "grid"),
    [("v3", 4, 8, "2,2,1"), ("v4", 4, 4, "2,2,1"), ("v5e", 8, 8, "2,4,1"), ("7x", 8, 8, "2,2,1,2")],
)
def test_one_host_gets_a_process_for_each_chip(host, monkeypatch, generation, chips, devices, grid):
    host.has(generation, chips)
    monkeypatch.setattr(plugins, "device_type", lambda: "TPU")
    assert plugins.host() == plugins.Host(devices, chips)
    assert told(2, chips) == ("1,1,1", grid, "2", "2", "8478", peers(["localhost"], chips))


@pytest.mark.parametrize(
    ("generation", "kind", "hosts", "host_grid", "grid"),
    [
        ("v3", "v2-32", 4, None, "4,4,1"),
        ("v3", "v3-64", 8, None, "4,8,1"),
        ("v3", "v3-1024", 128, None, "16,32,1"),
        ("v4", "v4-16", 2, "1,1,2", "2,2,2"),
        ("v4", "v4-128", 16, "1,1,16", "2,2,16"),  # not the type's usual shape
        ("v5e", "v5litepod-16", 4, "2,2,1", "4,4,1"),
        ("v5p", "v5p-32", 4, "1,1,4", "2,2,4"),
        ("v6e", "v6e-32", 8, "2,4,1", "4,8,1"),
    ],
)
def test_a_pod(host, generation, kind, hosts, host_grid, grid):
    host.has(generation, 4, cloud_tpu(kind, hosts, 1, host_grid))
    everyone = peers([f"10.0.0.{n}" for n in range(hosts)], 4)
    assert tpu.process_count() == 4
    assert told(3, 4) == ("1,1,1", grid, "7", "3", "8479", everyone)
    assert told(0, 1) == (None,) * 6  # libtpu's own default is a process for each host


def test_a_pod_of_7x_has_a_process_for_each_half_of_a_chip(host):
    host.has("7x", 8, cloud_tpu("tpu7x-16", 2, 1))
    assert told(3, 8) == ("1,1,1", "2,2,2,2", "11", "3", "8479", peers(["10.0.0.0", "10.0.0.1"], 8))


@pytest.mark.parametrize(
    "variables",
    [
        {"TPU_WORKER_ID": 2, "TPU_HOST_BOUNDS": "2,2,1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"},
        {"CLOUD_TPU_TASK_ID": 2, "TPU_ACCELERATOR_TYPE": "v5litepod-16"},
        {
            "TPU_WORKER_ID": 2,
            "TPU_PROCESS_BOUNDS": "2,2,1",
            "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1",
            "TPU_PROCESS_ADDRESSES": "a:8471,b:8471,c:8471,d:8471",
            "TPU_PROCESS_PORT": 8471,
        },
    ],
)
def test_gke_describes_hosts_and_its_variables_are_recast_for_chips(host, variables):
    host.has("v5e", 4, **GKE, **variables)
    assert (tpu.process_count(), tpu.device_count()) == (4, 4)
    assert told(1, 4) == ("1,1,1", "4,4,1", "9", "1", "8477", peers("abcd", 4))
    assert told(0, 1) == tuple(map(os.environ.get, ORDER))
    assert not host.requests


def test_kaggles_presets_are_replaced_only_for_several_processes(host):
    host.has("v5e", 8, **KAGGLE)
    assert told(5, 8) == ("1,1,1", "2,4,1", "5", "5", "8481", peers(["localhost"], 8))
    assert told(0, 1)[-1] == "local"


def test_presets_that_fit_are_honoured(host):
    presets = ("1,2,1", "2,1,1", "1", "2,3", "9001", "localhost:9000,localhost:9001")
    host.has("v4", 4, **{ORDER[i]: presets[i] for i in (0, 1, 5)})
    assert (tpu.process_count(), tpu.device_count()) == (2, 4)
    assert told(1, 2) == presets


@pytest.mark.parametrize(
    ("variables", "processes", "devices"),
    [
        ({"TPU_PROCESS_BOUNDS": "1,2,1"}, 2, 4),
        ({"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "2,2,1"}, 1, 8),
        ({"TPU_PROCESS_BOUNDS": "4,4,1"}, 4, 8),
        ({"TPU_VISIBLE_CHIPS": "2,3"}, 2, 4),
    ],
)
def test_presets_cap_the_processes(host, variables, processes, devices):
    host.has("v3", 4, **variables)
    assert (tpu.process_count(), tpu.device_count()) == (processes, devices)


def test_visible_chips_are_dealt_among_the_processes(host):
    host.has("v5e", 4, TPU_VISIBLE_CHIPS="2,3")
    assert told(1, 2) == ("1,1,1", "1,2,1", "1", "3", "8477", peers(["localhost"], 2))


def test_a_process_alone_has_one_chip_even_on_a_pod(host):
    host.has("v4", 4, cloud_tpu("v4-16", 2, 1, "1,1,2"))
    assert told(0, 1, alone=True) == ("1,1,1", "1,1,1", "0", "0", "8476", "localhost:8476")


def test_worker_ids_do_not_follow_the_launchers_order(host):
    host.has("v4", 4, cloud_tpu("v4-16", 2, 0, "1,1,2"), PODLING_HOSTS="y,x", PODLING_HOST_INDEX=1)
    assert told(1, 4)[2:] == ("1", "1", "8477", peers(["10.0.0.0", "10.0.0.1"], 4))


def test_a_job_on_one_host_of_a_pod_does_not_wait_for_the_others(host):
    host.has("v4", 4, cloud_tpu("v4-16", 2, 1, "1,1,2"), PODLING_HOSTS="x")
    assert told(0, 1) == ("2,2,1", "1,1,1", "0", None, "8476", "localhost:8476")
    assert told(1, 4) == ("1,1,1", "2,2,1", "1", "1", "8477", peers(["localhost"], 4))


def test_hosts_that_only_the_launcher_knows(host):
    host.has("v4", 4, TPU_SKIP_MDS_QUERY=1, PODLING_HOSTS="x,y", PODLING_HOST_INDEX=1)
    with pytest.raises(RuntimeError, match=r"nothing gives their grid.*TPU_ACCELERATOR_TYPE"):
        tpu.prepare(0, 1)
    os.environ["TPU_ACCELERATOR_TYPE"] = "v4-16"
    assert told(0, 1) == ("2,2,1", "1,1,2", "1", None, "8476", "x:8476,y:8476")


@pytest.mark.parametrize(
    ("count", "variables", "expected"),
    [
        (8, {}, "8 processes were started on this host, but it has 4 TPU chips"),
        (2, {}, "2 processes were started"),
        (4, {"PODLING_HOSTS": "a,b", "PODLING_HOST_INDEX": 0}, "2 hosts, but .* slice has 4"),
        (4, {"TPU_PROCESS_BOUNDS": "2x2"}, "TPU_PROCESS_BOUNDS is '2x2', but must be a grid"),
    ],
)
def test_jobs_that_would_hang_are_refused(host, count, variables, expected):
    host.has("v3", 4, cloud_tpu("v3-32", 4, 0), **variables)
    with pytest.raises(RuntimeError, match=expected):
        tpu.prepare(0, count)


@pytest.mark.parametrize(("generation", "megacore"), [("v4", "megacore_dense"), ("v5e", None)])
def test_defaults(host, generation, megacore):
    host.has(generation, 4)
    tpu.prepare(0, 1)
    assert os.environ.get("TPU_MEGACORE") == megacore
    assert os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] == "1"
