"""Calls a model's repeated blocks as its plan says: pinned, recomputed, or in a loop."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from podling.parallel import recomputation, structure
from podling.parallel.layout import Layout
from podling.parallel.looping import Loop
from podling.runtime.devices import is_xla
from podling_host.base.plan import Plan


def _trains(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()


@dataclass(eq=False)
class _Forward:
    """Takes the place of a block's `forward`."""

    block: nn.Module
    layout: Layout
    how: str
    room: float  # for its activations, over all devices
    offloads: bool
    loop: Loop | None

    def __post_init__(self) -> None:
        self._plain = self.block.forward
        self.__signature__ = inspect.signature(self._plain)

    def _how(self, args: Any, kwargs: Any) -> str:
        if self.how == "none" or not _trains(self.block):
            return "none"
        leaves = (*args, *kwargs.values())
        # Transformers' blocks would add to a cache a second time.
        has_cache = any(hasattr(type(it), "get_seq_length") for it in leaves)
        hidden = next(filter(is_xla, tree_leaves(leaves)), None)
        if hidden is None or has_cache or getattr(self.block, "gradient_checkpointing", False):
            return "none"
        if self.how != "auto":
            return self.how
        return "all" if self.offloads else recomputation.choose(self.block, hidden, self.room)

    def compute(self, args: Any, kwargs: Any, in_loop: bool = False) -> Any:
        if args and is_xla(args[0]):
            args = self.layout.pin(args[0], has_tokens=args[0].dim() == 3), *args[1:]
        if in_loop or (how := self._how(args, kwargs)) == "none":
            return self._plain(*args, **kwargs)
        return recomputation.call(self._plain, args, kwargs, how, self.offloads)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.loop and not torch.compiler.is_compiling() and _trains(self.block):
            with torch._C.DisableTorchFunctionSubclass():  # a look would end the loop
                recomputes = self._how(args, kwargs) == "all"
            if getattr(self.block, "gradient_checkpointing", False):
                self.loop.report("the model checkpoints them itself")
            elif (result := self.loop.defer(self.block, args, kwargs, recomputes)) is not None:
                return result
        return self.compute(args, kwargs)


def _compute(block: nn.Module, args: Any, kwargs: Any, in_loop: bool) -> Any:
    return vars(block)["_podling_forward"].compute(args, kwargs, in_loop)


def _without_cache(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook. By default, Transformers fills a cache in training too."""
    if not _trains(module) or kwargs.get("use_cache") is not None:
        return None
    given = inspect.signature(module.forward).bind_partial(*args).arguments
    return None if "use_cache" in given else (args, kwargs | {"use_cache": False})


def install_blocks(
    model: nn.Module, hows: dict[str, str], plan: Plan, layout: Layout, room: float
) -> None:
    """`hows` says what each block recomputes, by its name."""
    loops: dict[str, Loop] = {}
    for name, how in hows.items():
        block, parent = model.get_submodule(name), name.rpartition(".")[0]
        loop = None
        if plan.loop:
            if parent not in loops:
                loops[parent] = Loop(parent or "the model", _compute)
                structure.caller(model, parent).register_forward_hook(loops[parent].finish)
            if recomputation.has_side_effects(block):
                loops[parent].report("they update running statistics")
            else:
                loop = loops[parent]
        forward = _Forward(block, layout, how, room, "activations" in plan.offload, loop)
        vars(block).update(forward=forward, _podling_forward=forward)
    for module in model.modules():
        is_pretrained = hasattr(module, "_init_weights")
        if is_pretrained and "use_cache" in inspect.signature(module.forward).parameters:
            module.register_forward_pre_hook(_without_cache, with_kwargs=True)
