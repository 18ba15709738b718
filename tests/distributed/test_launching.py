"""Starting replicas, and what happens when one of them fails."""

import textwrap

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
from podling.runtime import plugins
from support.jobs import run_script

IMPORTS = """
import os, sys, torch, torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp

def total(ordinal):
    return xm.all_reduce("sum", torch.tensor(ordinal + 1).to("xla")).item()
"""


def run_cell(code, **variables):
    """As a notebook does: the functions have no file to be imported from."""
    return run_script("-c", IMPORTS + textwrap.dedent(code), **{"CPU_NUM_DEVICES": 2, **variables})


def test_a_notebook_launches_with_default_arguments_after_using_the_device():
    run = run_cell("""
        torch.ones(1).to("xla")
        try:
            xmp.spawn(total, start_method="fork")
        except RuntimeError as error:
            print(error)
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        torch_xla.launch(lambda ordinal, to: to.put(total(ordinal)), args=(results,))
        print(results.get(), results.get())
    """)
    refusal, totals = run.stdout.splitlines()
    assert "Move every use of the device" in refusal
    noise = [line for line in run.stderr.splitlines() if "libtpu" not in line]  # it prints a tip
    assert (totals, noise, run.returncode) == ("3 3", [], 0)


def test_failures_reach_the_caller_and_end_the_other_replicas():
    run = run_cell("""
        import multiprocessing

        class Broken:
            def __iter__(self):
                yield torch.ones(1)
                raise KeyError("bad sample")

        def raises(ordinal):
            from torch_xla.distributed.parallel_loader import MpDeviceLoader
            for _ in MpDeviceLoader(Broken() if ordinal else [torch.ones(1)] * 3, "xla"):
                total(ordinal)

        def dies(ordinal):
            total(ordinal)
            if ordinal:
                os.kill(os.getpid(), 9)
            xm.rendezvous("never")

        def returns_early(ordinal):
            xm.rendezvous("alone") if ordinal == 0 else sys.exit(0)

        for fn in (raises, dies, returns_early):
            try:
                xmp.spawn(fn, nprocs=2, start_method="fork")
            except Exception as error:
                print(repr(str(error)))
            assert not multiprocessing.active_children()
    """)
    raised, died, returned = run.stdout.splitlines()
    assert "in __iter__" in raised
    assert "bad sample" in raised
    assert "process 1 terminated with signal SIGKILL" in died
    assert "replica 1 has returned without reaching it" in returned
    assert run.returncode == 0, run.stderr


def test_forked_replicas_share_the_wrapped_weights():
    run = run_cell("""
        model = torch.nn.Linear(4096, 4096)  # 64 MiB
        wrapped = xmp.MpModelWrapper(model)

        def private_mebibytes():
            lines = open("/proc/self/smaps_rollup").read().splitlines()
            return sum(int(x.split()[1]) for x in lines if x.startswith("Private_Dirty")) / 1024

        def move(ordinal):
            torch_xla.device()
            before = private_mebibytes()
            copy = wrapped.to("xla")
            grown = private_mebibytes() - before
            assert torch.equal(copy.weight.cpu(), model.weight) and model.weight.is_cpu
            os.write(1, f"{grown}\\n".encode())

        xmp.spawn(move, start_method="fork")
    """)
    grown = [float(line) for line in run.stdout.split()]
    assert len(grown) == 2, run.stderr
    # A CPU device's own memory is the host's, so one copy is the least; a second would make 128.
    assert max(grown) < 96


def test_torchrun(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(IMPORTS + "torch_xla.launch(lambda i: os.write(1, b'%d' % total(i)))")
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    run = run_script(*torchrun, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script)
    assert (run.stdout, run.returncode) == ("33", 0), run.stderr


def test_nprocs(monkeypatch):
    calls = []
    torch_xla.device()
    monkeypatch.setattr(plugins, "host", lambda: plugins.Host(4, 4))
    xmp.spawn(lambda *args: calls.append(args), ("inline",), nprocs=1)
    with pytest.raises(ValueError, match="nprocs is 2, but this host has 4"):
        xmp.spawn(print, nprocs=2)
    monkeypatch.setattr(plugins, "host", lambda: plugins.Host(1, 1))
    with pytest.warns(UserWarning, match="nprocs is 8, but this host has 1"):
        xmp.spawn(lambda *args: calls.append(args), ("one chip",), nprocs=8)
    assert calls == [(0, "inline"), (0, "one chip")]


def test_a_lone_process_is_its_own_only_replica():
    x = torch.arange(2.0).to("xla")
    assert xm.all_reduce("sum", x, scale=2).tolist() == [0, 2]
    assert xm.all_gather(x).tolist() == xm.all_to_all(x, 0, 0, 1).tolist() == [0, 1]
    assert xm.rendezvous("tag", b"x") == [b"x"]
    assert xm.is_master_ordinal(local=False)


def test_unseeded_replicas_forked_after_training_on_the_cpu():
    run = run_cell("""
        def job(ordinal):
            import faulthandler
            faulthandler.dump_traceback_later(200, exit=True)
            torch.set_num_threads(2)
            train()
            seeds = xm.mesh_reduce("seeds", torch.xla.initial_seed(), set)
            xm.master_print(len(seeds), (torch.ones(1 << 20) / 4).to("xla").mean().item())

        def train():
            torch.nn.Linear(512, 512)(torch.randn(512, 512)).relu().sum().backward()

        torch.set_num_threads(2)
        train()
        torch_xla.launch(job, start_method="fork")
        train()
    """)
    assert (run.returncode, run.stdout) == (0, "2 0.25\n"), run.stderr
