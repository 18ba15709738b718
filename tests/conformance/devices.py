"""The devices that can be put to the test."""

import torch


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


DEVICES = {device.name: device for device in (Xla, Cpu)}
