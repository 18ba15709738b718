"""Loaders and step closures on one device."""

import collections
import dataclasses
import threading

import pytest
import torch
import transformers
from torch.nn.utils.rnn import pack_sequence

import torch_xla
import torch_xla.core.xla_model as xm
from podling.runtime import steps
from torch_xla.debug import metrics
from torch_xla.distributed.parallel_loader import MpDeviceLoader, ParallelLoader

Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    more: list


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "podling-loader"]


def test_a_loader_shows_the_inner_ones_settings_but_not_its_state():
    inner = torch.utils.data.DataLoader(range(6), batch_size=3)
    inner.state_dict = dict
    loader = MpDeviceLoader(inner, "xla")
    assert (loader.batch_size, loader.dataset, loader.sampler) == (3, range(6), inner.sampler)
    assert not hasattr(loader, "state_dict")


def test_tied_tensors_come_back_as_one():
    x = torch.arange(4.0).view(2, 2).to("xla")
    moved = xm._maybe_convert_to_cpu({"x": x, "tied": x.detach(), "turned": x.t(), "row": x[0]})
    assert moved["x"] is moved["tied"]
    assert (moved["turned"].tolist(), moved["row"].tolist()) == ([[0, 2], [1, 3]], [0, 1])


def test_any_nested_batch_keeps_its_types():
    x = torch.arange(3)
    batch = {
        "pair": Pair(x, "text"),
        "class": Batch(x, [(x, None)]),
        "encoding": transformers.BatchEncoding({"input_ids": x}),
        "packed": pack_sequence([x]),
    }
    (moved,) = MpDeviceLoader([batch], "xla")
    assert {k: type(v) for k, v in moved.items()} == {k: type(v) for k, v in batch.items()}
    tensors = [moved["pair"].x, moved["class"].x, moved["class"].more[0][0]]
    tensors += [moved["encoding"].input_ids, moved["packed"].data]
    assert [(t.device.type, t.tolist()) for t in tensors] == [("xla", [0, 1, 2])] * 5
    assert (moved["pair"].name, moved["packed"].batch_sizes.device.type) == ("text", "cpu")
    assert batch["encoding"]["input_ids"] is batch["class"].x is x


def test_batches_are_uploaded_ahead_of_the_loop():
    asked = threading.Event()

    def batches():
        yield from [torch.ones(2)] * 3
        asked.set()

    torch_xla.sync(wait=True)
    metrics.clear_all()
    loader = iter(MpDeviceLoader(batches(), "xla"))
    assert asked.wait(60)
    assert metrics.metric_data("TransferToDeviceTime")[0] == 3
    assert len(list(loader)) == 3


@pytest.mark.parametrize(("together", "syncs"), [(1, 6), (2, 4)])
def test_it_syncs_between_batches_and_at_the_end(together, syncs):
    metrics.clear_all()
    loader = MpDeviceLoader(range(5), "xla", batches_per_execution=together)
    assert (list(loader), len(loader)) == ([0, 1, 2, 3, 4], 5)
    assert metrics.counter_value("MarkStep") == syncs


def test_batches_are_dealt_to_the_devices_in_turn():
    devices = torch_xla.devices()
    loader = ParallelLoader(torch.arange(2 * len(devices)), devices)
    for i, device in enumerate(devices):
        own = [(batch.device, batch.item()) for batch in loader.per_device_loader(device)]
        assert own == [(device, i), (device, i + len(devices))]


def test_a_short_last_round_is_dealt_too():
    devices = torch_xla.devices()
    assert len(devices) > 1
    loader = ParallelLoader(torch.arange(len(devices) + 1), devices)
    parts = [loader.per_device_loader(device) for device in devices]
    expected = [[0, len(devices)], *([i] for i in range(1, len(devices)))]
    assert [len(part) for part in parts] == [len(it) for it in expected]
    assert [[batch.item() for batch in part] for part in parts] == expected


@pytest.mark.parametrize("error", [ValueError("bad sample"), SystemExit("bad sample")])
def test_an_exception_arrives_in_order_with_its_traceback(error):
    def broken_dataset():
        yield 1
        raise error

    loader = iter(MpDeviceLoader(broken_dataset(), "xla"))
    assert next(loader) == 1
    with pytest.raises(type(error), match="bad sample") as raised:
        next(loader)
    assert raised.traceback[-1].name == "broken_dataset"


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stray_stop_iteration_is_not_the_end_of_the_epoch(workers):
    class Exhausted:
        def __getitem__(self, index):
            return next(iter(()))

    loader = torch.utils.data.DataLoader(Exhausted(), sampler=range(2), num_workers=workers)
    with pytest.raises(RuntimeError, match="the dataset raised StopIteration"):
        list(MpDeviceLoader(loader, "xla"))


def test_leaving_early_leaks_no_thread():
    for _ in MpDeviceLoader(iter(int, 1), "xla"):
        assert len(loader_threads()) == 1
        break
    assert loader_threads() == []


def test_bad_options():
    with pytest.raises(TypeError, match="expected a ShardingSpec"):
        iter(MpDeviceLoader([], "xla", input_sharding=("data", None)))
    with pytest.raises(ValueError, match="expected an xla device, got cpu"):
        iter(MpDeviceLoader([], "cpu"))


@pytest.mark.parametrize("run_async", [False, True])
def test_closures_run_in_order_at_the_sync_and_their_errors_surface(run_async):
    seen, x = [], torch.ones(1).to("xla")
    for i in range(3):
        xm.add_step_closure(lambda t: seen.append(t.item()), (x + i,), run_async)
    assert seen == []
    torch_xla.sync(wait=True)
    assert seen == [1, 2, 3]
    xm.add_step_closure(lambda: 1 / 0, run_async=run_async)
    with pytest.raises(ZeroDivisionError):
        torch_xla.sync(wait=True)


def test_closures_run_in_a_loop_that_never_syncs():
    weight, seen = torch.zeros(1, device="xla", requires_grad=True), []
    optimizer = torch.optim.SGD([weight], lr=1)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := weight.sum()).backward()
        optimizer.step()
        xm.add_step_closure(lambda t: seen.append(t.item()), (loss,))
    assert seen == [0, -1, -2]
    torch_xla.sync()


def test_rate_tracker(monkeypatch):
    times = iter([0, 1, 3, 4])
    monkeypatch.setattr(steps, "time", type("Clock", (), {"monotonic": times.__next__}))
    tracker = xm.RateTracker(smooth_factor=0.5)
    tracker.add(10)
    assert tracker.rate() == 10
    tracker.add(60)
    assert (tracker.rate(), tracker.global_rate()) == (20, 17.5)
