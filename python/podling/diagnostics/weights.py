"""Where parameters are made, and how their marks split them."""

import math
import sys
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from podling import _engine
from podling.job import stacks
from podling.runtime import ranks
from podling.runtime.devices import is_xla
from podling.runtime.parameter_names import named_parameters


class Weights:
    def __init__(self) -> None:
        self._origins = WeakIdKeyDictionary()

    def note(self, _module: torch.nn.Module, _name: str, parameter: torch.Tensor) -> None:
        if parameter not in self._origins:
            self._origins[parameter] = stacks.lines(stacks.walk(sys._getframe()))

    def _describe(self, parameter: torch.Tensor, name: str, devices: int) -> dict[str, Any]:
        here = stacks.lines(stacks.walk(sys._getframe()))
        sharding = _engine.at_boundary(_engine.sharding_of(parameter), parameter.shape)
        counts = sharding.tile_counts() if sharding else [1]
        tiles = [tuple(sharding.tile_of(device)) if sharding else () for device in range(devices)]
        numbers = {tile: number for number, tile in enumerate(sorted(set(tiles)))}
        return {
            "name": name,
            "lines": self._origins.get(parameter, here),
            "shape": list(parameter.shape),
            "bytes": parameter.nbytes,
            "shard_count": math.prod(counts),
            "shard_of_device": [numbers[tile] for tile in tiles],
        }

    def of(self, optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
        """Empty unless there are devices to split them over. It runs and waits for nothing."""
        if not (_engine.started() and ranks.is_spmd() and len(_engine.global_devices()) > 1):
            return []
        parameters = [
            it for group in optimizer.param_groups for it in group["params"] if is_xla(it)
        ]
        devices = len(_engine.global_devices())
        names = {id(it): name for name, it in reversed([*named_parameters()])}
        return [
            self._describe(it, names.get(id(it), f"parameter {position}"), devices)
            for position, it in enumerate(parameters)
        ]
