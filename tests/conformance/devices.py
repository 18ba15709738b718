"""The devices that can be put to the test."""

import os
import random

import torch

from conformance import samples


class Cpu:
    """The reference against itself, which tests the harness."""

    name = "cpu"

    def start_counting(self):
        pass

    def finish(self):
        pass

    def fallbacks(self):
        return []


class Xla:
    name = "xla"

    def __init__(self):
        # Imported here so that the process that forks the workers never loads XLA.
        import torch_xla
        from torch_xla.debug import metrics

        self._sync = torch_xla.sync
        self._metrics = metrics
        # A runtime that cannot start should stop the run, not fail every entry.
        torch.ones(1, device=self.name).item()

    def start_counting(self):
        self._metrics.clear_all()

    def finish(self):
        self._sync(wait=True)

    def fallbacks(self):
        return sorted(self._metrics.executed_fallback_ops())


class Split(Xla):
    """SPMD over four devices, with each operand split at random."""

    def __init__(self):
        os.environ.update(XLA_USE_SPMD="1", CPU_NUM_DEVICES="4")
        super().__init__()
        from support.splits import split_at_random

        self._random = random.Random()
        samples.upload_observers.append(lambda x: x.is_xla and split_at_random(x, self._random))

    def start_counting(self):
        super().start_counting()
        self._random.seed(0)


DEVICES = {"xla": Xla, "split": Split, "cpu": Cpu}
