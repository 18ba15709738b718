"""Replicas as threads of this process, for one epoch at a time."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from podling import _engine
from podling.data.device_loader import ParallelLoader
from podling.distributed.spawn import run_in_threads
from podling.job import job
from podling.runtime import default_seed, devices, steps


class Context:
    """What one replica keeps from epoch to epoch, such as its optimizer."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def getattr_or(self, name: str, defval: Any) -> Any:
        if vars(self).get(name) is None:
            vars(self)[name] = defval() if callable(defval) else defval
        return vars(self)[name]


class _WholeRounds:
    """A batch that only some replicas got would leave them waiting for the others."""

    def __init__(self, loader: Any, count: int) -> None:
        self._loader, self._count = loader, count

    def __len__(self) -> int:
        return len(self._loader) // self._count * self._count

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        rounds = zip(*[(it for it in batches)] * self._count, strict=False)
        return (batch for each in rounds for batch in each)


class DataParallel:
    """A copy of `network`, a module or a function that makes one, on each device. With an empty
    `device_ids` it stays where it is. Keywords are those of `ParallelLoader`."""

    def __init__(
        self,
        network: nn.Module | Callable[[], nn.Module],
        device_ids: Sequence[torch.device | str] | None = None,
        **kwargs: Any,
    ) -> None:
        module = network if isinstance(network, nn.Module) else network()
        chosen = devices.devices() if device_ids is None else device_ids
        indices = sorted(map(devices.index_of, chosen))
        is_alone = job.mode() == _engine.Mode.INDEPENDENT and job.process().count == 1
        if len(indices) > 1 and not (is_alone and indices == list(range(devices.device_count()))):
            raise RuntimeError(
                "DataParallel: expected one device, or all those of a job of one process, but got "
                f"{list(map(str, chosen))}. For other jobs use torch_xla.launch."
            )
        self.devices = [f"xla:{devices.index_of(it)}" for it in chosen]
        self.models = [copy.deepcopy(module).to(it) for it in self.devices]
        self._is_native, self._options = not self.models, kwargs
        if self._is_native:
            self.models = [module]
            self.devices = list({str(it.device) for it in module.parameters()}) or ["cpu"]
            if len(self.devices) > 1:
                raise RuntimeError(f"DataParallel: the model is on several devices: {self.devices}")
        self._contexts = [Context(torch.device(it)) for it in self.devices]

    def __call__(
        self, loop_fn: Callable[..., Any], loader: Iterable[Any], batchdim: int = 0, **kwargs: Any
    ) -> list[Any]:
        """The results of `loop_fn(model, loader, device, context, **kwargs)` on each device."""

        def loop(i: int, batches: Iterable[Any]) -> Any:
            context = self._contexts[i]
            return loop_fn(self.models[i], batches, context.device, context, **kwargs)

        if self._is_native:
            return [loop(0, enumerate(loader))]
        count, mode = len(self.devices), _engine.mode()

        def run(i: int) -> Any:
            _engine.exchange_device(devices.index_of(self.devices[i]))
            default_seed.seed_replica()
            result = loop(i, dealer.per_device_loader(self.devices[i]))
            steps.sync(wait=True)
            return result

        steps.sync(wait=True)
        dealer = ParallelLoader(_WholeRounds(loader, count), self.devices, **self._options)
        _engine.set_mode(_engine.Mode.REPLICAS if count > 1 else mode)
        try:
            results = run_in_threads(run, self.devices)
        finally:
            dealer.close()
        _engine.set_mode(mode)
        return results
