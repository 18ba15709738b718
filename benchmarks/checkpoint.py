"""Time how long a background save stalls training, against copying the state to the host.

The stall is all the time that the loop loses: in `save_async`, and in the steps that run while the
checkpoint is being written. Those steps are small and then sleep, as a host waits for an
accelerator, so that no CPU device competes with the writer for cores.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from statistics import median

import torch
from torch import nn

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

ROUNDS, TARGET = 5, 1.5
WIDTH = 1024
DEVICE_SECONDS = 0.05


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def small_step() -> Callable[[], None]:
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(8))).to("xla")
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.ones(8, 8).to("xla")

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync(wait=True)
        time.sleep(DEVICE_SECONDS)

    return step


def large_state(mebibytes: int) -> list[torch.Tensor]:
    """As many small tensors as large ones, as in a model with its optimizer."""
    count = max(mebibytes * 2**20 // (4 * WIDTH**2), 1)
    weights = [torch.randn(WIDTH, WIDTH).to("xla") for _ in range(count)]
    if xr.is_spmd():
        mesh = xs.get_1d_mesh("fsdp")
        for weight in weights:
            xs.mark_sharding(weight, mesh, ("fsdp", None))
    tensors = [*weights, *(torch.randn(WIDTH).to("xla") for _ in range(count))]
    torch._foreach_mul_(tensors, 2)  # which puts them on the device
    return tensors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=256, help="size of the state")
    parser.add_argument("--to", help="folder or URL to save under; by default a temporary one")
    args = parser.parse_args()
    tensors, step = large_state(args.mebibytes), small_step()
    for _ in range(3):
        step()

    def measure(checkpoints: CheckpointManager, number: int) -> dict[str, float]:
        copies: list[torch.Tensor] = []
        times = {"copy to the host": seconds(lambda: copies.extend(it.cpu() for it in tensors))}
        copies.clear()
        whole = seconds(lambda: checkpoints.save(2 * number, {"state": tensors}))
        steps = range(int(1.5 * whole / DEVICE_SECONDS) + 1)  # enough to outlast the writing
        usual = sum(seconds(step) for _ in steps)
        call = seconds(lambda: checkpoints.save_async(2 * number + 1, {"state": tensors}))
        meanwhile = sum(seconds(step) for _ in steps) + seconds(checkpoints.join)
        return times | {"save": whole, "save_async": call, "stall": call + meanwhile - usual}

    with tempfile.TemporaryDirectory() as folder:
        checkpoints = CheckpointManager(args.to or folder, 1, max_to_keep=1)
        rounds = [measure(checkpoints, number) for number in range(ROUNDS)]
    times = {name: median(measured[name] for measured in rounds) for name in rounds[0]}
    copy = times["copy to the host"]
    for name, taken in times.items():
        print(f"{name:17} {taken * 1e3:7.0f} ms, {taken / copy:.2f} times the copy")
    verdict = "holds" if times["stall"] <= TARGET * copy else "MISSED"
    print(f"The stall is at most {TARGET:.2f} times the copy: {verdict}")


if __name__ == "__main__":
    main()
