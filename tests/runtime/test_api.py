"""Devices, syncing and metrics under their torch_xla names."""

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.debug import metrics


def test_devices():
    count, kind = torch_xla.device_count(), xr.device_type()
    assert torch_xla.devices() == [torch.device("xla", i) for i in range(count)]
    assert xm.get_xla_supported_devices() == [f"xla:{i}" for i in range(count)]
    assert torch_xla.real_devices() == [f"{kind}:{i}" for i in range(count)]
    assert xm.xla_device() == torch_xla.device() == torch.device("xla:0")
    assert xm.xla_device_hw(xm.xla_device()) == kind
    assert xr.global_runtime_device_count() == xr.addressable_device_count() == count
    assert (xr.world_size(), xr.global_ordinal(), xr.process_count()) == (1, 0, 1)


def test_an_index_sets_the_default_and_tensors_move_between_devices():
    last = torch_xla.device_count() - 1
    if last == 0:
        pytest.skip("needs two devices")
    try:
        torch_xla.device(last)
        x = torch.arange(3.0).to("xla") + 1
    finally:
        torch_xla.device(0)
    assert x.device == torch.device("xla", last)
    assert (x.to("xla:0") * 2).tolist() == [2, 4, 6]


def test_metrics_count_compiles_runs_and_transfers():
    torch_xla.sync(wait=True)
    metrics.clear_all()
    x = torch.ones(3, 11, 7).to("xla")
    for _ in range(3):
        x = x.cos()
        xm.mark_step()
    xm.wait_device_ops()
    counters = {name: metrics.counter_value(name) for name in metrics.counter_names()}
    counters = {name: n for name, n in counters.items() if "PersistentCache" not in name}
    assert counters == {"UncachedCompile": 1, "CachedCompile": 2, "MarkStep": 3}
    samples = {name: metrics.metric_data(name)[0] for name in metrics.metric_names()}
    assert samples == {
        "CompileTime": 1,
        "EmitTime": 1,
        "ExecuteTime": 3,
        "TransferToDeviceTime": 1,
        "OutboundData": 1,
        "TensorsGraphSize": 3,
    }
    assert "Metric: ExecuteTime\n  TotalSamples: 3\n" in metrics.metrics_report()
    assert "Counter: MarkStep\n  Value: 3\n" in metrics.short_metrics_report()
    assert metrics.counter_value("unknown") is metrics.metric_data("unknown") is None
