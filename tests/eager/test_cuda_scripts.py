"""What scripts for CUDA call, once their device's name is changed."""

import pytest
import torch
import torchvision
from torch import nn

import torch_xla
from support.parity import assert_parity


def test_a_type_name_round_trips():
    counts = torch.arange(3)
    for like in (torch.ones(1, device="xla"), torch.ones(1, dtype=torch.bool, device="xla")):
        for cast in (counts.type(like.type()), counts.to("xla").type(dtype=like.type())):
            assert (cast.device, cast.tolist()) == (like.device, counts.to(like.dtype).tolist())
    assert counts.type("torch.FloatTensor").type() == "torch.FloatTensor"
    with pytest.raises(ValueError, match="invalid type"):
        counts.type("torch.xla.NoTensor")


def test_a_prefetcher_that_was_written_for_cuda():
    side, start, end = torch.xla.Stream(), torch.xla.Event(True), torch.xla.Event(True)
    start.record()
    with torch.xla.stream(side):
        batch = torch.arange(4.0).pin_memory().to("xla", non_blocking=True)
        ready = side.record_event()
    torch.xla.current_stream().wait_stream(side)
    torch.xla.current_stream().wait_event(ready)
    batch.record_stream(torch.xla.current_stream())
    total = batch.sum()
    end.record()
    side.synchronize()
    assert (total.item(), ready.query(), start.elapsed_time(end) > 0) == (6, True, True)
    with pytest.raises(ValueError, match="enable_timing"):
        ready.elapsed_time(end)


def test_memory_statistics_count_what_has_only_been_recorded():
    torch_xla.sync(wait=True)
    before = torch.xla.memory_allocated()
    x = torch.ones(2**20, device="xla") + 1
    assert torch.xla.memory_allocated() - before >= 0.99 * x.nbytes
    assert torch.xla.max_memory_allocated(0) >= torch.xla.memory_reserved("xla:0")
    free, total = torch.xla.mem_get_info()
    assert 0 < free < total == torch.xla.get_device_properties(0).total_memory
    assert torch.xla.get_device_name()


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adagrad])
def test_a_table_with_sparse_gradients_trains(kind, optimizer):
    def train(weight, ids):
        table = kind(9, 3, sparse=True, _weight=weight, padding_idx=0)
        stepper = optimizer(table.parameters(), 0.1)
        for step in range(2):
            stepper.zero_grad()
            table(ids + step).square().sum().backward()
            stepper.step()
        return table.weight.detach()

    assert_parity(train, torch.linspace(-1, 1, 27).view(9, 3), torch.tensor([[1, 1], [0, 7]]))


BOXES = torch.tensor([[0.0, 0, 4, 4], [1, 0, 4, 4], [2, 2, 3, 3]])


@pytest.mark.filterwarnings("ignore::podling.FallbackWarning")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.fft2(x).real,
        torch.linalg.inv,
        lambda x: torch.linalg.cholesky(x.float().square().sum(0).diag().bfloat16()),
        lambda x: x.quantile(0.3),
        lambda x: torchvision.ops.nms(BOXES.to(x), x[0, :3], 0.5),
        lambda x: torchvision.ops.roi_align(x[None, None], [BOXES.to(x)], 2),
    ],
)
def test_autocast_widens_what_the_cpus_does(function):
    x = (torch.arange(16.0).sin().view(4, 4) + 2 * torch.eye(4)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        expected = function(x)
    with torch.autocast("xla"):
        actual = function(x.to("xla"))
    torch.testing.assert_close(actual.cpu(), expected)
