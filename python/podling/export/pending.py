"""The work that has been recorded and has not run, as StableHLO."""

import gc
from collections.abc import Sequence

import torch

from podling import _engine
from podling.runtime.devices import is_xla, require_xla


def _pending_tensors() -> list[torch.Tensor]:
    plain = (torch.Tensor, torch.nn.Parameter)
    found = [it for it in gc.get_objects() if type(it) in plain and it.is_xla]
    found += [it.grad for it in found if it.is_leaf and is_xla(it.grad)]
    here = [it for it in dict.fromkeys(found) if it.device.index == _engine.current_device()]
    return list(filter(_engine.is_pending, here))


def program(tensors: Sequence[torch.Tensor] | None) -> str:
    listed = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors or ())
    require_xla("get_stablehlo", *listed)
    return _engine.pending_program(listed or _pending_tensors())
