"""Runs commands on the hosts of a test's cluster, and checks what a training run has left."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from schedulers import training
from support.jobs import environment
from support.launches import PATIENCE

NAMES = ("node1", "node2")
SCRIPT = Path(training.__file__)


class Command:
    """It ends with its host at the latest. A file takes its output, as daemons keep a pipe open."""

    def __init__(self, cluster, host, *words, **variables):
        defaults = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin:/usr/sbin",
            "HOME": cluster.home(host),
            "TMPDIR": "/run",
            "CPU_NUM_DEVICES": 2,
        }
        with tempfile.NamedTemporaryFile(prefix=host, dir=cluster.folder, delete=False) as log:
            self._log = Path(log.name)
            self._process = subprocess.Popen(
                [*cluster.inside(host), *map(str, words)],
                env=environment(**defaults | variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def output(self):
        return self._log.read_text()

    def wait(self):
        try:
            return self._process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"it hangs:\n{self.output}") from None

    def succeed(self):
        assert self.wait() == 0, self.output
        return self.output

    def fail(self):
        assert self.wait() != 0, self.output
        return self.output


def assert_as_on_one_device(folder, processes, devices=4, resumed=0, hosts=NAMES):
    """Every process has ended with the weights that PyTorch gets from the whole batches."""
    model, batches = training.model_and_batches()
    for x, y in batches:
        training.step(model, x, y)
    seen = [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
    assert [(it["devices"], it["resumed"]) for it in seen] == [(devices, resumed)] * processes
    assert {it["host"] for it in seen} == set(hosts)
    assert len({(it["host"], it["host_index"]) for it in seen}) == len(hosts)
    assert {it["host_index"] for it in seen} == set(range(len(hosts)))
    for it in seen:
        torch.testing.assert_close(torch.tensor(it["weights"]), training.weights(model))
