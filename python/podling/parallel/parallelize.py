"""Applies a plan to a model."""

import math
import os
import warnings
import weakref
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from podling import _engine
from podling.parallel import offloading, recomputation, structure, unfilled
from podling.parallel.blocks import install_blocks
from podling.parallel.experts import install_experts
from podling.parallel.layout import Layout, is_marked
from podling.runtime import memory, ranks
from podling.spmd import sharding
from podling.spmd.mesh import get_global_mesh, set_global_mesh
from podling_host.base.environment import variable
from podling_host.base.plan import Plan

Module = TypeVar("Module", bound=nn.Module)

# The rest is for gathered weights, logits and the compiler's own temporaries.
_USABLE_MEMORY = 0.7

applied: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# Each sees a model and its blocks, before it is split.
observers: list[Callable[[nn.Module, list[nn.Module]], None]] = []


def given_plan() -> Plan:
    """That of `podling run --plan`, or else the default."""
    text = variable("PODLING_PLAN")
    return Plan.from_json(text, "PODLING_PLAN") if text else Plan()


def _check(model: nn.Module, plan: Plan, blocks: dict[str, nn.Module]) -> None:
    count = sum(it.numel() for it in model.parameters())
    if plan.parameters not in (None, count):
        raise ValueError(
            f"parallelize: the plan is for a model of {plan.parameters:,} parameters, but this "
            f'{type(model).__name__} has {count:,}. To use it anyway, remove its "parameters".'
        )
    if isinstance(plan.recompute, tuple) and len(plan.recompute) != len(blocks):
        raise ValueError(
            f"parallelize: the plan says what {len(plan.recompute)} blocks recompute, but the "
            f"model has {len(blocks)}. Give one entry for each, or one word for all."
        )
    heads = structure.head_counts(model)
    if odd := [name for name, count in heads.items() if count % plan.tensor]:
        raise ValueError(
            f"parallelize: the plan has tensor {plan.tensor}, which does not divide the model's "
            f"{odd[0]}. Choose a divisor of {math.gcd(*heads.values())}."
        )
    experts = math.gcd(*(len(it) for it in structure.expert_weights(model)))
    if plan.expert > 1 and (experts == 0 or experts % plan.expert):
        raise ValueError(
            f"parallelize: the plan has expert {plan.expert}, but the model has {experts} experts "
            "that are stacked in one weight. Choose a divisor of that, or use fsdp."
        )


def _split_weights(
    model: nn.Module, layout: Layout, blocks: dict[str, nn.Module], copies: int
) -> float:
    """Returns the bytes that a device then needs to train them."""
    by_tensor, experts = structure.tensor_dimensions(model, blocks), structure.expert_weights(model)
    tables = {it.weight for it in model.modules() if isinstance(it, nn.Embedding)}
    needed = 0.0
    for param in model.parameters():
        spec = layout.of_weight(
            param.shape, by_tensor.get(param), param in experts, param in tables
        )
        if not is_marked(param):
            sharding.mark_sharding(param, layout.mesh, spec)
        parts = layout.parts([axis for entry in spec for axis in entry])
        needed += param.nbytes * (copies if param.requires_grad else 1) / parts
    return needed


def apply(model: nn.Module, plan: Plan) -> Layout:
    blocks = structure.repeated_blocks(model)
    layout = Layout(plan)
    _check(model, plan, blocks)
    for observer in observers:
        observer(model, list(blocks.values()))
    unfilled.move_to_device(model)
    # A trained weight also has a gradient, and Adam's two moments. Where those are offloaded, a
    # loop has to stack the first two in each step.
    copies = 2 if "optimizer" in plan.offload and not plan.loop else 4
    needed = _split_weights(model, layout, blocks, copies)
    if get_global_mesh() is None:
        set_global_mesh(layout.mesh)

    free = _USABLE_MEMORY * memory.get_memory_info()["bytes_limit"] - needed
    room = free * layout.mesh.size() / max(len(blocks), 1)
    each = plan.recompute if isinstance(plan.recompute, tuple) else [plan.recompute] * len(blocks)
    hows = {name: it for name, it in zip(blocks, each, strict=True) if blocks[name] not in applied}
    stateful = [name for name in hows if recomputation.has_side_effects(blocks[name])]
    refused = [name for name in stateful if hows[name] in ("cheap", "all")]
    install_blocks(model, hows | dict.fromkeys(stateful, "none"), plan, layout, room)
    install_experts(model, layout)
    if "optimizer" in plan.offload:
        offloading.offload_state(model.parameters())
    if refused:
        warnings.warn(
            f"parallelize: {', '.join(refused)} would update running statistics twice, and so "
            "recompute nothing.",
            stacklevel=3,
        )
    model.register_forward_pre_hook(layout.pin_batch, with_kwargs=True)
    applied.update(model.modules())
    return layout


def parallelize(model: Module, plan: Plan | str | os.PathLike[str] | None = None) -> Module:
    """Move the model to all devices, split as the plan or its file says, and return it.

    Its classes, parameter objects and state dict keys stay. Weights that are marked stay so.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"parallelize: expected a Module, but got {type(model).__name__}.")
    if not isinstance(plan, Plan | str | os.PathLike | None):
        raise TypeError(f"parallelize: expected a Plan or its file, but got {type(plan).__name__}.")
    if model in applied:
        raise ValueError(
            "parallelize: this model has a plan already. For another, build the model again."
        )
    chosen = given_plan() if plan is None else plan if isinstance(plan, Plan) else Plan.load(plan)
    ranks.use_spmd()
    apply(model, chosen)
    _engine.flush()  # weights that the device draws would lengthen the first step's program
    return model
