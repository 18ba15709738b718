"""Replays the graphs of `torch.compile`, whose guards have already checked the Python around."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from podling import _engine
from podling.compile.replay.cache import ReplayCache
from podling.runtime.devices import is_xla


def _stays_on_xla(graph: torch.fx.Graph) -> bool:
    for node in graph.nodes:
        if node.op == "call_module" or (node.op == "call_function" and "print" in node.name):
            return False
        values = tree_leaves(node.meta.get("val", node.meta.get("example_value")))
        if node.op != "get_attr" and any(torch.is_tensor(x) and not is_xla(x) for x in values):
            return False
    return True


def replaying(module: torch.fx.GraphModule) -> Callable[..., Any]:
    """`module.forward`, which runs only for arguments of a form that it has not seen."""
    if not _stays_on_xla(module.graph):
        return module.forward
    # Each recording has its other arguments, and its results that are no tensors.
    cache = ReplayCache[tuple[list[Any], _engine.Replay, dict[int, Any]]]()

    def run(*args: Any) -> Any:
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        needs_autograd = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if needs_autograd or _engine.Recorder.is_active():
            return module.forward(*args)
        numbers = [] if len(tensors) == len(args) else [x for x in args if not torch.is_tensor(x)]
        if found := cache.replay(lambda it: it[1].run(tensors) if it[0] == numbers else None):
            (_, _, others), results = found
            for position, other in others.items():
                results[position] = other
            return tuple(results)
        if not cache.backoff.miss():
            return module.forward(*args)

        recorder = _engine.Recorder(tensors, False)
        try:
            results = module.forward(*args)
        finally:
            recorder.stop()
        if not isinstance(results, tuple | list):
            return results
        others = {i: x for i, x in enumerate(results) if not torch.is_tensor(x)}
        try:
            replay = recorder.finish([x if torch.is_tensor(x) else None for x in results])
        except _engine.NotReplayable:
            return results
        cache.add((numbers, replay, others))
        return results

    return run
