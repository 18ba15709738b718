"""A TPU bills, so the CPU never takes its place unasked."""

import os
from unittest import mock

import pytest

from podling import _engine
from podling.runtime import plugins
from podling_cli.doctor import machine
from podling_host.cluster import tpu_host
from support.tpu_host import cloud_tpu, fake_tpu_host


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(_engine, "started", lambda: False)
    find = plugins.find_spec
    monkeypatch.setattr(plugins, "find_spec", lambda it: None if it == "libtpu" else find(it))
    monkeypatch.setattr(plugins, "NVIDIA_CONTROL", tmp_path / "absent")
    with fake_tpu_host(tmp_path) as stand_in:
        yield stand_in


def assert_refused_unless_the_cpu_is_chosen(expected):
    with pytest.raises(RuntimeError, match=expected):
        plugins._find_plugin()
    os.environ["PJRT_DEVICE"] = "CPU"
    assert plugins._find_plugin()[0].endswith("xla_cpu_pjrt.so")


def test_googles_other_devices_are_no_tpu(host):
    host.plug("0x001f", "0x010802")
    assert (tpu_host.has_tpu(), plugins.device_type()) == (False, "CPU")


def test_a_tpu_without_libtpu(host):
    host.has("v5e", 4)
    assert_refused_unless_the_cpu_is_chosen(r"TPU is not installed.*PJRT_DEVICE=CPU.*pip install")


@pytest.mark.parametrize(
    ("model", "kind", "name"),
    [("0x0083", "0x0", "TPU 8"), ("0x007c", "0x0", "TPU 8"), ("0x00ee", "0x120000", "TPU")],
)
def test_a_chip_that_is_newer_than_podling(host, model, kind, name):
    host.plug(model, kind)
    os.environ["TPU_LIBRARY_PATH"] = "libtpu.so"
    assert next(machine.chips()).status == "failed"
    with pytest.raises(RuntimeError, match="does not know"):
        plugins.host()
    assert_refused_unless_the_cpu_is_chosen(rf"has a {name} \(PCI device {model}\)")


@pytest.mark.parametrize(("visible", "expected"), [("", 2), ("4,5,6,7", 2), ("6", 0)])
def test_a_process_takes_the_gpu_that_its_scheduler_has_left_it(host, visible, expected):
    os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE="4", RANK="2", CUDA_VISIBLE_DEVICES=visible)
    assert plugins._cuda_options()["visible_devices"] == [expected]


def test_a_ray_worker_that_was_told_its_host_is_alone(host):
    host.has("v5e", 4, cloud_tpu("v5litepod-16", 4, 1), WORLD_SIZE=16, LOCAL_WORLD_SIZE=4, RANK=6)
    rays = {"TPU_HOST_BOUNDS": "1,1,1", "TPU_CHIPS_PER_HOST_BOUNDS": "1,1,1"}
    with mock.patch.dict(os.environ, rays, TPU_VISIBLE_CHIPS="2"):
        with pytest.raises(RuntimeError, match="RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS=1"):
            plugins._tpu_options()
        os.environ.update(WORLD_SIZE="4", RANK="2")  # a job of this host may keep them
        plugins._tpu_options()
        assert os.environ["TPU_PROCESS_BOUNDS"] == "2,2,1"
    plugins._tpu_options()
    assert (os.environ["TPU_PROCESS_BOUNDS"], os.environ["CLOUD_TPU_TASK_ID"]) == ("4,4,1", "6")


def test_a_gpus_memory_can_be_set(host):
    assert plugins._cuda_options() == {"preallocate": False, "memory_fraction": 0.95}
    os.environ.update(PJRT_ALLOCATOR_FRACTION="1", PJRT_ALLOCATOR_PREALLOCATE="true")
    os.environ["PJRT_ALLOCATOR_CUDA_ASYNC"] = "1"
    expected = {"preallocate": True, "memory_fraction": 1.0, "allocator": "cuda_async"}
    assert plugins._cuda_options() == expected
    for text in ("75", "0", "most", "nan"):
        os.environ["PJRT_ALLOCATOR_FRACTION"] = text
        with pytest.raises(RuntimeError, match="must be a number above 0 and at most 1"):
            plugins._cuda_options()
