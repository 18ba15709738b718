"""Signals from outside, to a script with loader workers."""

import gc
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from checkpoints.states import Run, assert_same, manager, restored
from support.jobs import environment
from support.launches import Launcher, until

pytestmark = pytest.mark.long

SCRIPT = """
import multiprocessing, signal, sys, time, torch
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: print("own handler", flush=True))
    checkpoints = CheckpointManager(sys.argv[1], 10**9)
    loader = torch.utils.data.DataLoader(
        range(1, 10**6), num_workers=1, multiprocessing_context=sys.argv[2]
    )
    for step in loader:
        checkpoints.save_async(step, {"step": int(step)})
        if step == 3:
            print("training", flush=True)
            sys.stdin.readline()
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_sigterm_to_every_process_saves_and_exits(tmp_path, start_method):
    (tmp_path / "train.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "train.py", tmp_path / "run", start_method],
        env=environment(),
        start_new_session=True,
        text=True,
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
    ) as job:
        try:
            assert job.stdout.readline() == "training\n"
            os.killpg(job.pid, signal.SIGTERM)
            time.sleep(1)  # for the death of a worker to reach the trainer
            output, errors = job.communicate("\n", timeout=200)  # until the worker is gone too
        finally:
            job.kill()
    assert (job.returncode, output) == (143, "own handler\n"), errors
    assert "SIGTERM: step 4 is saved" in errors
    assert "Traceback" not in errors
    assert manager(tmp_path / "run").all_steps() == [4]
    assert restored(tmp_path / "run", 4) == {"step": 4}


EVALUATES = """
import sys, torch, torch_xla
import torch_xla.core.xla_model as xm, torch_xla.distributed.spmd as xs, torch_xla.runtime as xr
from checkpoints.states import Run, manager

def shard(model):
    xs.mark_sharding(model[0].weight, xs.get_1d_mesh("x"), ("x", None))

def main(_):
    run = Run(prepare=shard) if xr.is_spmd() else Run()
    checkpoints = manager(sys.argv[1], 500, chkpt_on_preemption=True)
    for step in (1, 2):
        checkpoints.save_async(step, run.train(1).objects())
    manager(sys.argv[2]).save(2, run.objects())
    run.schedule.step()
    with torch.no_grad():
        for batch in range(10**9):
            xm.all_reduce("sum", run.model(torch.randn(4, 4).to("xla")).sum()).item()
            if batch == 3:
                xm.master_print("evaluating", flush=True)

if __name__ == "__main__":
    main(0) if xr.is_spmd() else torch_xla.launch(main, start_method="fork")
"""


@pytest.mark.parametrize(
    "options",
    [
        ["--simulate", "1x2"],
        ["--simulate", "1x2", "--env", "PODLING_DEVICES_PER_PROCESS=2"],
        ["--simulate", "2x1", "--env", "XLA_USE_SPMD=1"],
    ],
    ids=["processes", "threads", "hosts"],
)
def test_sigterm_in_an_evaluation_saves_the_last_step(tmp_path, options):
    (tmp_path / "train.py").write_text(EVALUATES)
    podling = Launcher(tmp_path)
    job = podling.start("run", *options, "--", sys.executable, "train.py", "run", "expected")
    try:
        podling.await_lines("evaluating", 1)
    finally:
        job.terminate()
        errors = podling.finish(job).stderr
    assert "SIGTERM: step 2 is saved" in errors
    assert "Traceback" not in errors
    assert sorted(it.name for it in (tmp_path / "run").iterdir()) == ["2"]
    for rank in (0, 1):
        for name, state in (states := {"run": {}, "expected": {}}).items():
            manager(tmp_path / name).restore(2, state, rank=rank)
        assert_same(states["run"], states["expected"])


RUNS_AHEAD = """
import sys, time, torch, torch_xla
import torch_xla.distributed.spmd as xs, torch_xla.runtime as xr
from checkpoints.states import manager

checkpoints = manager(sys.argv[1], 500, chkpt_on_preemption=True)
checkpoints.save_async(1, {"step": 1})
rows = xs.mark_sharding(torch.ones(2, 4).to("xla"), xs.get_1d_mesh("x"), ("x", None))
for _ in range(2 + (xr.process_index() == int(sys.argv[2]))):
    total = rows.sum()
    torch_xla.sync()
print("resting", flush=True)
time.sleep(200)
"""


@pytest.mark.parametrize("ahead", ["0", "1"])
def test_sigterm_stops_a_host_that_is_a_step_ahead_of_the_others(tmp_path, ahead):
    (tmp_path / "train.py").write_text(RUNS_AHEAD)
    podling = Launcher(tmp_path)
    options = ["--simulate", "2x1", "--env", "XLA_USE_SPMD=1"]
    job = podling.start("run", *options, "--", sys.executable, "train.py", "run", ahead)
    try:
        podling.await_lines("resting", 2)
    finally:
        job.terminate()
        errors = podling.finish(job).stderr
    assert "SIGTERM: step 1 is saved" in errors
    assert "Traceback" not in errors
    assert "error" not in errors


def test_sigterm_ends_an_evaluation_once_it_has_saved(tmp_path):
    run, checkpoints = Run().train(2), manager(tmp_path, 500, chkpt_on_preemption=True)
    state = {**run.objects(), "losses": [1.0]}
    checkpoints.save_async(2, state)
    expected = {**run.snapshot(), "losses": [1.0]}
    run.schedule.step()
    state["losses"].append(torch.rand(1).item())
    signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        time.sleep(200)
    expected["schedule"]["milestones"] = dict(expected["schedule"]["milestones"])
    assert_same(restored(tmp_path, 2), expected)


@pytest.mark.parametrize("change", ["a step", "averaged weights"])
def test_a_state_that_has_changed_is_not_saved_under_the_last_step(tmp_path, caplog, change):
    run, checkpoints = Run().train(1), manager(tmp_path, 500, chkpt_on_preemption=True)
    checkpoints.save_async(1, run.objects())
    if change == "a step":
        run.train(1)
    else:
        for param in run.model.parameters():
            param.data.copy_(torch.zeros(param.shape))
    signal.raise_signal(signal.SIGTERM)
    until(lambda: "waits for the next call" in caplog.text)
    with pytest.raises(SystemExit, match="143"):
        checkpoints.save_async(2, run.objects())
    assert checkpoints.all_steps() == [2]


def test_each_manager_of_a_loop_saves_before_the_exit(tmp_path):
    managers = [manager(tmp_path / name, 500, chkpt_on_preemption=True) for name in "ab"]
    with pytest.raises(SystemExit, match="143"):  # noqa: PT012
        for step in (1, 2, 3):
            for checkpoints in managers:
                checkpoints.save_async(step, {"step": step})
            signal.raise_signal(signal.SIGTERM)
    assert [it.all_steps() for it in managers] == [[2], [2]]


def test_sigterm_is_put_off_only_in_a_process_that_trains(tmp_path):
    gc.collect()  # of the other tests' managers
    heard = []
    previous = signal.signal(signal.SIGTERM, lambda *_: heard.append("own handler"))
    try:
        checkpoints = manager(tmp_path, 10, chkpt_on_preemption=True)
        signal.raise_signal(signal.SIGTERM)
        assert not checkpoints.should_save(1)
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(len(heard))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        del checkpoints
        signal.raise_signal(signal.SIGTERM)
        assert len(heard) == 2
    finally:
        signal.signal(signal.SIGTERM, previous)
