"""What scripts for CUDA call, once their device's name is changed."""

import functools
import re
import runpy
import warnings
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader

import torch_xla
from support.jobs import run_script
from support.parity import assert_parity, compiles, no_host_read

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch has an accelerator")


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


@pytest.mark.long  # it passes the peak of all earlier tests
def test_a_peak_that_cannot_be_reset_says_that_it_is_a_bound():
    x = torch.ones(2**20, device="xla") + 1
    torch.xla.synchronize()
    del x
    torch.xla.reset_peak_memory_stats()
    with pytest.warns(UserWarning, match="upper bound"):
        peak = torch.xla.max_memory_allocated()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        x = torch.empty(peak - torch.xla.memory_allocated() + 1, dtype=torch.uint8).to("xla")
        x.max().item()
        assert torch.xla.max_memory_allocated() > peak


@without_gpu
@pytest.mark.filterwarnings("error")
def test_pinned_memory_needs_no_gpu():
    ones = torch.ones(2, 3, pin_memory=True)
    torch.empty_like(ones.t(), pin_memory=True).copy_(torch.tensor([1.0], pin_memory=True))
    (batch,) = DataLoader(list(ones), 2, pin_memory=True)
    assert batch.to("xla", non_blocking=True).tolist() == ones.tolist()


@without_gpu
def test_the_users_code_finds_xla_as_the_accelerator():
    assert torch.accelerator.is_available()
    x = torch.ones(2, device=torch.accelerator.current_accelerator()) + 1
    torch.accelerator.set_device_index(torch.accelerator.current_device_index())
    torch.accelerator.synchronize()
    assert (x.is_xla, torch.accelerator.device_count()) == (True, torch.xla.device_count())
    assert torch.accelerator.memory_allocated() >= x.nbytes
    assert torch.accelerator.current_stream().device == x.device
    assert not eval("torch.accelerator.is_available()", {"torch": torch, "__name__": "accelerate"})


@without_gpu
def test_what_names_cuda_says_what_to_write():
    x = torch.ones(2, 2).to("xla")
    for call in (x.cuda, nn.Linear(1, 1).cuda, torch.cuda.synchronize, lambda: x.to(0)):
        with pytest.raises((RuntimeError, AssertionError), match=r'Write \.to\("xla"\)'):
            call()
    with pytest.warns(UserWarning, match="autocast") as caught:
        torch.autocast("cuda", torch.bfloat16)
    assert caught[0].filename == __file__
    assert 'Write torch.autocast("xla")' in str(caught[0].message)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with torch.autocast("cuda", enabled=False), torch.xla.amp.autocast():
            assert (x @ x).dtype == torch.float16
        assert torch.amp.GradScaler().is_enabled()
        assert torch.xla.amp.GradScaler().is_enabled()


@pytest.mark.long
@pytest.mark.parametrize("processes", [1, 2])
def test_a_gpt_that_was_written_for_cuda(processes, tmp_path):
    script = Path(__file__).with_name("gpt_for_cuda.py")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    launcher = (*torchrun, f"--nproc-per-node={processes}") if processes > 1 else ()
    run = run_script(*launcher, script, "xla", tmp_path)
    assert run.returncode == 0, run.stderr
    assert not re.search(r"\wWarning", run.stderr)
    runpy.run_path(str(script))["main"]("cpu", tmp_path)
    *expected, _ = torch.load(tmp_path / "cpu0.pt")
    for rank in range(processes):
        *actual, kind = torch.load(tmp_path / f"xla{rank}.pt")
        assert kind == "xla"
        torch.testing.assert_close(actual, expected)


@pytest.mark.long
def test_sparse_adam_moves_the_rows_that_were_looked_up_even_with_no_gradient():
    def train(weight, host_weight, batches):
        table = nn.Embedding(9, 3, sparse=True, _weight=weight, padding_idx=0)
        on_host = nn.Embedding(9, 3, sparse=True, _weight=host_weight.cpu().clone())
        optimizer = torch.optim.SparseAdam([table.weight, on_host.weight], 0.1, maximize=True)
        counts = []
        for step, (first, second, third) in enumerate(batches):
            ids = [it.clone() for it in (first, second, third)]
            torch_xla.sync()
            counts.append(compiles())
            with no_host_read():
                optimizer.zero_grad(set_to_none=step < 1)
                (table(ids[0]).square().sum() + 0 * table(ids[1]).sum()).backward()
                table(ids[2]).sum().backward()
                on_host(torch.tensor([step])).sum().backward()
                optimizer.step()
        assert counts[-1] == counts[-2]
        return table.weight.detach(), on_host.weight.detach().to(weight.device)

    batches = torch.randint(9, (6, 3, 2), generator=torch.Generator().manual_seed(0))
    assert_parity(train, *torch.linspace(-1, 1, 54).view(2, 9, 3), batches)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "optimizer",
    [functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.Adagrad, torch.optim.SparseAdam],
)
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
