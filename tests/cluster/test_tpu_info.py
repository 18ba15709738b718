"""What torch_xla's names say of a real TPU, of a simulated one, and of none."""

import os

import pytest

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from podling import _engine
from podling.runtime import plugins, tpu_info
from podling_host.cluster.tpu import explain_xrt_config
from support.tpu_host import cloud_tpu, fake_tpu_host
from torch_xla._internal import tpu
from torch_xla.core import xla_env_vars
from torch_xla.experimental import pjrt
from torch_xla.experimental import tpu as old_tpu


@pytest.fixture
def host(tmp_path):
    with fake_tpu_host(tmp_path) as stand_in:
        yield stand_in


@pytest.fixture
def _no_runtime(monkeypatch):
    monkeypatch.setattr(_engine, "started", lambda: False)
    for name in ("platform", "local_devices", "global_devices"):
        monkeypatch.setattr(_engine, name, lambda: pytest.fail("the runtime was started"))


@pytest.mark.usefixtures("_no_runtime")
def test_without_a_tpu(host):
    assert (tpu.num_available_devices(), tpu.num_available_chips()) == (0, 0)
    for name in (old_tpu.version, old_tpu.get_tpu_env):
        with pytest.raises(OSError, match="this host has no TPU"):
            name()
    assert pjrt.using_pjrt()
    assert pjrt.broadcast_master_param is xm.broadcast_master_param
    assert xla_env_vars.HOST_ORDINAL == "XRT_HOST_ORDINAL"
    assert not host.requests


@pytest.mark.usefixtures("_no_runtime")
def test_a_real_pod(host):
    host.has("v3", 4, cloud_tpu("v2-32", 4, 3), TPU_LIBRARY_PATH="libtpu.so")
    assert (xr.device_type(), xm.xla_device_hw("xla:0")) == ("TPU", "TPU")
    assert (tpu.num_available_devices(), tpu.num_available_chips()) == (8, 4)
    assert not host.requests  # Lightning counts devices in every Trainer
    assert (tpu.version(), tpu.worker_id(), tpu.num_tpu_workers()) == (2, 3, 4)
    assert tpu.get_tpu_env()[xla_env_vars.ACCELERATOR_TYPE] == "v2-32"
    assert (tpu.get_worker_ips()[1], tpu.num_local_processes()) == ("10.0.0.1", 4)


@pytest.mark.parametrize(
    ("generation", "chips", "name", "version"),
    [("v4", 4, "v4-8", 4), ("v5e", 1, "v5litepod-1", 5), ("7x", 8, "tpu7x-8", 7)],
)
def test_a_tpu_that_nothing_describes_is_known_by_its_chips(host, generation, chips, name, version):
    host.has(generation, chips, TPU_SKIP_MDS_QUERY=1)
    assert (tpu.get_tpu_type(), tpu.version()) == (name, version)
    assert tpu.get_worker_ips() == ["localhost"]


@pytest.mark.parametrize(("generation", "chips", "name"), [("v3", 4, "v3-8"), ("7x", 8, "tpu7x-8")])
def test_a_simulation_counts_as_the_real_host_does(host, monkeypatch, generation, chips, name):
    def counts():
        return tpu.num_available_devices(), tpu.num_available_chips(), tpu.get_tpu_type()

    monkeypatch.delenv("CPU_NUM_DEVICES")
    with monkeypatch.context() as simulating:
        simulating.setenv("PODLING_SIMULATE", name)
        played = counts()
    host.has(generation, chips, TPU_SKIP_MDS_QUERY=1)
    assert played == counts() == (8, chips, name)


@pytest.mark.usefixtures("_no_runtime")
def test_a_simulated_pod_before_the_runtime_starts(host, monkeypatch):
    monkeypatch.delenv("CPU_NUM_DEVICES")
    os.environ.update(PODLING_SIMULATE="v3-32", PODLING_HOSTS="a,b,c,d", PODLING_HOST_INDEX="2")
    xr.set_device_type("TPU")
    assert xr.device_type() == xm.xla_device_hw("xla") == "TPU"
    assert plugins.device_type() == "CPU"
    assert (tpu.num_available_devices(), tpu.num_available_chips(), tpu.version()) == (8, 4, 3)
    assert tpu.num_available_devices() == plugins.host().device_count
    described = tpu.get_tpu_env()
    assert (described["WORKER_ID"], described["TPU_PROCESS_BOUNDS"]) == ("2", "2,2,1")
    os.environ["PODLING_SIMULATE"] = "v9-1"
    with pytest.raises(RuntimeError, match="PODLING_SIMULATE: 'v9-1' is not a known TPU type"):
        xr.device_type()


def test_simulated_devices_have_the_names_and_places_of_chips(monkeypatch):
    if torch_xla.real_devices() != ["CPU:0", "CPU:1"]:
        pytest.skip("needs the CPU's two devices")
    monkeypatch.setenv("PODLING_SIMULATE", "v5litepod-4")
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    xr.set_device_type("TPU")
    assert torch_xla.real_devices() == ["TPU:0", "TPU:1"]
    assert xm.xla_device(devkind="TPU").type == "xla"
    second = xr.global_runtime_device_attributes()[1]
    assert (second["name"], second["coords"], second["core_on_chip"]) == ("TPU:1", [1, 0, 0], 0)


@pytest.mark.parametrize(("variables", "times"), [({}, 1), ({"PODLING_HOST_INDEX": "1"}, 0)])
def test_the_first_host_says_once_that_it_simulates(host, capsys, variables, times):
    os.environ.update(variables, PODLING_SIMULATE="v5e-16")
    tpu_info.announce_simulation()
    tpu_info.announce_simulation()
    assert capsys.readouterr().err.count("the CPU plays a TPU v5e-16") == times


def test_xrt_tpu_config_gets_one_message(host, capsys):
    os.environ["XRT_TPU_CONFIG"] = "tpu_worker;0;10.0.0.2:8470"
    explain_xrt_config.cache_clear()
    explain_xrt_config()
    explain_xrt_config()
    (message,) = capsys.readouterr().err.splitlines()
    assert "XRT_TPU_CONFIG is ignored" in message
    assert "podling run --tpu" in message
