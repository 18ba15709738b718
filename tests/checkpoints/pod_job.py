"""One host of a small SPMD job, which interrupts itself as the plan says for this attempt."""

import json
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import podling
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from podling.data import ShardedDataset
from podling_host.storage import urls
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

EPOCHS, BATCH, INTERVAL = 12, 4, 3


class Saboteur:
    """Strikes `delay` seconds after the `count`-th event of its kind on its host."""

    def __init__(self, host=None, kind=None, count=0, delay=0, number=signal.SIGKILL):
        self.kind = kind if host == xr.process_index() else None
        self.count, self.delay, self.number = count, delay, number

    def note(self, kind):
        self.count -= kind == self.kind
        if kind == self.kind and self.count == 0:
            print(f"striking in a {kind}", flush=True)
            threading.Timer(self.delay, os.kill, (os.getpid(), self.number)).start()

    def watch_requests(self, url):
        attempt = urls.attempt

        def noted(where, verb, operation):
            if where.startswith(url) and verb in ("write", "remove"):
                self.note("save")
            return attempt(where, verb, operation)

        urls.attempt = noted


def jitter(image):
    pixels = torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8)
    return pixels / 255 + torch.rand(len(pixels)) / 10


def main(data_url, output, plan):
    xr.use_spmd()
    moments = json.loads(plan)[int(os.environ["TORCHELASTIC_RESTART_COUNT"]) :]
    saboteur = Saboteur(**moments[0] if moments else {})
    saboteur.watch_requests(output)
    mesh = xs.get_1d_mesh("data")
    data = ShardedDataset(data_url, batch_size=BATCH, transform=jitter)
    spec = xs.ShardingSpec(mesh, ("data", None), minibatch=True)
    loader = MpDeviceLoader(DataLoader(data, BATCH, num_workers=1), "xla", input_sharding=spec)

    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    model = nn.Sequential(nn.Linear(192, 8), nn.Dropout(), nn.Linear(8, 2)).to("xla")
    xs.mark_sharding(model[0].weight, mesh, (None, "data"))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7, gamma=0.9)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "data": data}
    state |= {"random": podling.RandomState(), "step": 0}
    checkpoints = CheckpointManager(output, INTERVAL, max_to_keep=1)
    if steps := checkpoints.all_steps():
        checkpoints.restore(steps[-1], state)
    if xr.process_index() == 0:
        print(f"starting after step {state['step']}", flush=True)

    for epoch in range(data.epoch, EPOCHS):
        data.set_epoch(epoch)
        for images, labels in data.track(loader):
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            state["step"] += 1
            checkpoints.save_async(state["step"], state)
            saboteur.note("step")
            time.sleep(0.01)  # so that no machine is fast enough to finish before a blow lands
    checkpoints.save(state["step"], state, force=True)
    xm.rendezvous("saved")


if __name__ == "__main__":
    main(*sys.argv[1:])
