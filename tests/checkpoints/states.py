"""A small training run, and ways to look at its state and its checkpoints."""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import enum
import importlib
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import podling
import torch_xla.core.xla_model as xm
from podling.distributed import batches
from podling.job import job

SAMPLE = Path(__file__).parent / "sample"


def xc():
    """Imported late, because it takes seconds."""
    return importlib.import_module("torch_xla.experimental.distributed_checkpoint")


def manager(path, interval=1, **options):
    return xc().CheckpointManager(path, interval, **{"chkpt_on_preemption": False, **options})


class Run:
    def __init__(self, seed=0, device="xla", prepare=lambda model: None):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2)).to(device)
        prepare(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 3], gamma=0.5)
        self.device = device

    def objects(self):
        return {
            "model": self.model,
            "optimizer": self.optimizer,
            "schedule": self.schedule,
            "random": podling.RandomState(),
        }

    def dicts(self):
        return {name: part.state_dict() for name, part in self.objects().items()}

    def load(self, dicts):
        for name, part in self.objects().items():
            part.load_state_dict(dicts[name])

    def train(self, steps):
        for _ in range(steps):
            self.model(torch.randn(4, 4).to(self.device)).square().sum().backward()
            xm.optimizer_step(self.optimizer)
            self.optimizer.zero_grad()
            self.schedule.step()
            xm.mark_step()
        return self

    def snapshot(self):
        return batches.map_tensors(self.dicts(), lambda t, _: t.to("cpu", copy=True))


class Phase(enum.Enum):
    WARMUP, DECAY = 1, 2


@dataclasses.dataclass
class Progress:
    phase: Phase = Phase.WARMUP
    seen: int = 0


def values():
    """What sample-values/ holds."""
    return {
        "common": {
            "best": np.float32(0.75),
            "histogram": np.arange(6).reshape(2, 3),
            "recent": collections.deque([0.5, 0.25], maxlen=3),
            "arguments": argparse.Namespace(data=Path("déjà"), layers=range(3), tags={"a"}),
            "started": datetime.datetime(2026, 1, 2, tzinfo=datetime.timezone.utc),
            "pair": (collections.defaultdict(int, a=1), frozenset([b"\xff"]), torch.bfloat16),
            "by number": {3: "a", -1: {}},
            "weights": [torch.arange(3.0).to("xla")],
        },
        "progress": Progress(Phase.DECAY, 7),
    }


def assert_same(actual, expected):
    """Exactly, in the keys and their types too."""
    if torch.is_tensor(expected):
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict):
        assert {it: type(it) for it in actual} == {it: type(it) for it in expected}
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert actual == expected, f"{actual!r:.200} is not {expected!r:.200}"


def restored(path, step):
    state = {}
    manager(path).restore(step, state)
    return state


def files_in(path):
    """But for the lease of a manager that is alive."""
    found = (it for it in Path(path).rglob("*") if it.is_file() and ".lease-" not in it.name)
    return sorted(str(it.relative_to(path)) for it in found)


def rank():
    return job.current().place().rank


@contextlib.contextmanager
def shared_folder():
    """One for all ranks of a job."""
    made = os.fsencode(tempfile.mkdtemp()) if rank() == 0 else b""
    folder = Path(os.fsdecode(xm.rendezvous("folder", made)[0]))
    try:
        yield folder
    finally:
        xm.rendezvous("done with the folder")
        if made:
            shutil.rmtree(folder)
