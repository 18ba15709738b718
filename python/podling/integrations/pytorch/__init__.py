"""Patches of PyTorch's Python code, each where PyTorch offers no hook."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from podling.integrations.import_hooks import wrap
from podling.integrations.pytorch import (  # noqa: F401
    checkpoint,
    control_flow,
    cuda,
    data_loader,
    distributed,
    dynamo,
    flex_attention,
    optimizers,
    profiler,
    rng,
    serialization,
    sharding,
    sparse_gradients,
    storage,
    tensor,
)
from podling.runtime import ranks
from podling.runtime.devices import is_xla
from podling.spmd import weights


def _reaches_xla(outputs: Sequence[torch.Tensor | GradientEdge]) -> bool:
    if any(map(is_xla, outputs)):
        return True
    pending: list[Any] = [it.node if isinstance(it, GradientEdge) else it.grad_fn for it in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            if any(it.device.type == "xla" for it in node._input_metadata):
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return False


def _run_backward(original: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    if not _reaches_xla(outputs):
        return original(outputs, *args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False):
        gradients = original(outputs, *args, **kwargs)
    if not ranks.is_spmd():
        return gradients
    if gradients is None:
        weights.shard_accumulated_gradients(outputs)
        return None
    inputs = kwargs["inputs"] if "inputs" in kwargs else args[3]
    return tuple(map(weights.sharded_like, gradients, inputs))


@functools.cache
def run_backward_on_callers_thread() -> None:
    """For the start of the runtime. Autograd makes its threads for devices at the first backward
    pass, and has none for xla if that came earlier. Recording needs none."""
    wrap(torch.autograd.graph, "_engine_run_backward", _run_backward)
