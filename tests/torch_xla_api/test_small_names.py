"""The names that need no job of several processes, each doing what it says."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.utils.utils as xu
from podling import _engine
from support.parity import assert_parity, compiled_modules, run_python
from torch_xla.debug import metrics
from torch_xla.experimental import callback
from torch_xla.test import test_utils
from torch_xla.utils import dlpack


def test_submodules_are_attributes(monkeypatch):
    monkeypatch.delattr(torch_xla, "core")
    monkeypatch.delattr(torch_xla.core, "xla_model")
    assert torch_xla.core.xla_model is xm
    assert torch_xla.experimental.xla_sharding.Mesh is torch_xla.distributed.spmd.Mesh
    assert not hasattr(torch_xla, "nothing")
    assert not hasattr(torch_xla.core, "xla_model.save")


def test_tensor_ids_find_tied_weights():
    identify = torch_xla._XLAC._xla_get_tensor_id
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(3)))
    model[1].weight = model[0].weight
    first, tied, other = map(identify, model.to("xla").state_dict().values())
    assert first == tied != other
    with pytest.raises(TypeError, match="expected an xla tensor"):
        identify(torch.ones(1))
    with pytest.raises(AttributeError, match=r"docs/reference/torch-xla\.md"):
        torch_xla._XLAC._xla_custom_call  # noqa: B018


def test_sync_multi_runs_and_old_metric_names_count():
    torch_xla.sync(wait=True)
    metrics.clear_all()
    x = torch.ones(2).to(torch_xla._XLAC._xla_get_default_device()) + 1
    torch_xla._XLAC._xla_sync_multi([x], [])
    assert metrics.metric_data("ExecuteTime")[0] == 1
    assert x.tolist() == [2, 2]
    for way in ("To", "From"):
        old, new = (metrics.metric_data(f"Transfer{way}{it}Time") for it in ("Server", "Device"))
        assert old == new is not None
    assert metrics.metric_data("ExecuteReplicatedTime") is None


def test_set_replication_in_a_plain_process():
    devices = xm.get_xla_supported_devices()
    if len(devices) == 1:
        pytest.skip("needs two devices")
    try:
        with pytest.warns(UserWarning, match="only replica"):
            xm.set_replication(devices[1], devices)
        assert (str(torch_xla.device()), torch_xla.runtime.world_size()) == (devices[1], 1)
        with pytest.raises(ValueError, match="expected all"):
            xm.set_replication(devices[0], [devices[1]])
    finally:
        xm.set_replication(devices[0], [])
    assert str(torch_xla.device()) == devices[0]


def test_devices_by_their_other_names():
    xr, last = torch_xla.runtime, xm.get_xla_supported_devices()[-1]
    assert xm.xla_real_devices() == torch_xla.real_devices()
    assert xm.xla_real_devices([last]) == [xr.runtime_device_attributes(last)["name"]]
    assert (xm.xla_device_kind(), xr.get_master_ip()) == ("cpu", "localhost")
    assert xm.is_xla_tensor(torch.ones(1).to(last))
    assert not xm.is_xla_tensor(torch.ones(1))


def test_a_tensor_is_ready_and_its_program_is_counted():
    count = torch_xla.runtime.get_num_cached_compilation_graph
    torch_xla.sync()
    before, seen = count(), []
    for _ in range(2):
        x = torch.ones(2, 3, 5, 7).to("xla").cos()
        callback.on_ready_callback(x, lambda it: seen.append(_engine.is_pending(it)))
        assert callback.on_ready_event(x).wait(5)
    assert (seen, count()) == ([False, False], before + 1)


@pytest.mark.long
def test_mat_mul_precision_is_pytorchs():
    run = run_python("""
        import torch, torch_xla.backends as backends
        backends.set_mat_mul_precision("default")
        print(torch.get_float32_matmul_precision(), backends.get_mat_mul_precision())
    """)
    assert run.stdout.split() == ["medium", "default"], run.stderr


def test_the_backward_barrier_changes_no_gradient():
    def call(x):
        torch.manual_seed(0)
        layer = torch.nn.Linear(2, 2).to(x.device)
        if x.is_xla:
            torch_xla.distributed.spmd.apply_backward_optimization_barrier(layer)
        return layer(x.sin())

    with compiled_modules() as modules:
        assert_parity(call, torch.ones(2, requires_grad=True))
    assert "optimization_barrier" in "".join(modules)


def test_utilities():
    data = {"a": (1, [2, "x"]), "b": SimpleNamespace(c=3)}
    doubled = xu.for_each_instance_rewrite(data, lambda it: type(it) is int, lambda it: it * 2)
    assert doubled == {"a": [2, [4, "x"]], "b": SimpleNamespace(c=6)}
    xu.for_each_instance(data, lambda it: type(it) is int, (seen := []).append)
    assert seen == [1, 2, 3]
    assert (xu.flatten_nested_tuple(data["a"]), xu.shape([[1, 2]] * 3)) == ((1, 2, "x"), [3, 2])
    assert [y.item() for _, y in xu.FnDataGenerator(torch.sum, 2, torch.ones, [3], 2)] == [6, 6]
    assert xu.timed(lambda: xu.parallel_work(2, pow, [2, 3], [2, 2]), "t=", seen.append) == [4, 9]
    assert re.fullmatch(r"t=\d+\.\d{3}ms", seen[-1])
    assert len(set(xu.get_free_tcp_ports(3))) == 3


def test_dlpack_copies_both_ways():
    array = np.arange(3.0)
    x = dlpack.from_dlpack(array)
    array[0] = 7
    assert x.is_xla
    assert torch.from_dlpack(dlpack.to_dlpack(x)).tolist() == [0, 1, 2]
    assert dlpack.from_dlpack(dlpack.to_dlpack(x)).tolist() == [0, 1, 2]
    assert dlpack.from_dlpack(x).tolist() == [0, 1, 2]


def test_sample_generator_repeats_in_every_pass():
    samples = xu.SampleGenerator(data=("x", "y"), sample_count=3)
    assert len(samples) == 3
    assert list(samples) == list(samples) == [("x", "y")] * 3
    with pytest.raises(ValueError, match="count from 0"):
        xu.SampleGenerator(None, -1)


def test_getenv_as(monkeypatch):
    assert xu.getenv_as("SOME_SETTING", int, 4) == 4
    for text, kind, value in [("3", int, 3), ("0", bool, False), ("True", bool, True)]:
        monkeypatch.setenv("SOME_SETTING", text)
        assert xu.getenv_as("SOME_SETTING", kind) is value
    with pytest.raises(ValueError, match="SOME_SETTING is 'True', which is no float"):
        xu.getenv_as("SOME_SETTING", float)


def test_progress_lines(capsys):
    device = torch_xla.device()
    test_utils.print_training_update(device, 20, torch.tensor(0.5).to(device), 8, 7.256, epoch=1)
    test_utils.print_test_update(device, 91.234)
    assert re.sub(r"\d\d:\d\d:\d\d", "T", capsys.readouterr().out).splitlines() == [
        "| Training Device=xla:0/0 Epoch=1 Step=20 Loss=0.50000 Rate=8.00 GlobalRate=7.26 Time=T",
        "| Test Device=xla:0/0 Accuracy=91.23 Time=T",
    ]


@pytest.mark.long
def test_tensorboard_reads_the_summaries(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert test_utils.get_summary_writer(None) is None
    metrics.clear_all()
    torch_xla.sync()
    writer = test_utils.get_summary_writer(str(tmp_path))
    test_utils.print_training_update("xla:0", 3, 0.5, 8, 7, summary_writer=writer)
    test_utils.write_to_summary(writer, 4, {"loss": torch.tensor(2.0).to("xla")}, True)
    test_utils.close_summary_writer(writer)
    events = EventAccumulator(str(tmp_path)).Reload()
    for tag, expected in {
        "examples/sec": (3, 8),
        "loss": (4, 2),
        "MarkStep__Value": (4, 1),
    }.items():
        assert [(it.step, it.value) for it in events.Scalars(tag)] == [expected]
