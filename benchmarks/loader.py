"""Time a loop whose loading is as slow as its step, with and without MpDeviceLoader.

Loading sleeps, as it does when it waits for a disk or a worker process, so that it does not compete
with a CPU device for cores. The loop reads its loss at every step, so only the loader can overlap.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from statistics import median

import torch
from torch import nn

import torch_xla
from torch_xla.distributed.parallel_loader import MpDeviceLoader

STEPS, ROUNDS, TARGET = 30, 3, 1.2


def main() -> None:
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(256, 512)

    def batches(seconds: float) -> Iterator[torch.Tensor]:
        for _ in range(STEPS):
            time.sleep(seconds)
            yield batch

    def train(loader: Iterable[torch.Tensor]) -> None:
        for x in loader:
            optimizer.zero_grad()
            loss = model(x.to("xla")).square().mean()
            loss.backward()
            optimizer.step()
            loss.item()
        torch_xla.sync(wait=True)

    def seconds_per_step(loop: Callable[[], object]) -> float:
        start = time.perf_counter()
        loop()
        return (time.perf_counter() - start) / STEPS

    train(batches(0))
    delay = seconds_per_step(lambda: train(batches(0)))
    loops: dict[str, Callable[[], object]] = {
        "step alone": lambda: train(batches(0)),
        "loading alone": lambda: list(batches(delay)),
        "plain loop": lambda: train(batches(delay)),
        "MpDeviceLoader": lambda: train(MpDeviceLoader(batches(delay), "xla")),
    }
    rounds = [{name: seconds_per_step(run) for name, run in loops.items()} for _ in range(ROUNDS)]
    times = {name: median(measured[name] for measured in rounds) for name in loops}
    slower = max(times["step alone"], times["loading alone"])
    for name, seconds in times.items():
        print(f"{name:15} {seconds * 1e3:6.1f} ms, {seconds / slower:.2f} times the slower part")
    verdict = "holds" if times["MpDeviceLoader"] <= TARGET * slower else "MISSED"
    print(f"MpDeviceLoader at most {TARGET:.2f} times the slower part: {verdict}")


if __name__ == "__main__":
    main()
