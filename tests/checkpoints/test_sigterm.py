"""Signals from outside, to a script with loader workers."""

import os
import signal
import subprocess
import sys
import time

import pytest

from checkpoints.states import manager, restored
from jobs import environment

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


def test_sigterm_is_put_off_only_in_a_process_that_trains(tmp_path):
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
