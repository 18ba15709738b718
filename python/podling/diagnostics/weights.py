"""Where parameters are made, and how their marks split them."""

import sys
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from podling import _engine
from podling.job import stacks
from podling.runtime import ranks
from podling.runtime.devices import is_xla
from podling.runtime.parameter_names import named_parameters
from podling.spmd.sharding import holders


class Weights:
    def __init__(self) -> None:
        self._origins = WeakIdKeyDictionary()

    def note(self, _module: torch.nn.Module, _name: str, parameter: torch.Tensor) -> None:
        if parameter not in self._origins:
            self._origins[parameter] = stacks.lines(stacks.walk(sys._getframe()))

    def _describe(self, parameter: torch.Tensor, name: str) -> dict[str, Any]:
        here = stacks.lines(stacks.walk(sys._getframe()))
        sharding = _engine.at_boundary(_engine.sharding_of(parameter), parameter.shape)
        shards = holders(sharding).values()
        numbers = {device: number for number, devices in enumerate(shards) for device in devices}
        return {
            "name": name,
            "lines": self._origins.get(parameter, here),
            "shape": list(parameter.shape),
            "bytes": parameter.nbytes,
            "shard_count": len(shards),
            "shard_of_device": [numbers[device] for device in sorted(numbers)],
        }

    def of(self, optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
        """Empty unless there are devices to split them over. It runs and waits for nothing."""
        if not (_engine.started() and ranks.is_spmd() and len(_engine.global_devices()) > 1):
            return []
        parameters = [
            it for group in optimizer.param_groups for it in group["params"] if is_xla(it)
        ]
        names = {id(it): name for name, it in reversed([*named_parameters()])}
        return [
            self._describe(it, names.get(id(it), f"parameter {position}"))
            for position, it in enumerate(parameters)
        ]
