"""Ends a dry run at the model's first call for training, with the sizes that a search needs."""

import math
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from podling.dry_run.journal import Journal
from podling.parallel import recomputation, structure
from podling.runtime.devices import is_xla


def _sizes(model: nn.Module, blocks: list[nn.Module], hidden: torch.Tensor) -> dict[str, int]:
    params, experts = list(model.parameters()), structure.expert_weights(model)
    element = 2 if torch.is_autocast_enabled("xla") else hidden.element_size()
    return {
        "parameters": sum(it.numel() for it in params),
        "weight_bytes": sum(it.nbytes for it in params),
        "trained_bytes": sum(it.nbytes for it in params if it.requires_grad),
        "element_bytes": element,
        "heads": math.gcd(*structure.head_counts(model).values()),
        "experts": math.gcd(*map(len, experts)),
        "blocks": len(blocks),
        "rows": len(hidden),
        "length": hidden.size(1) if hidden.dim() == 3 else 1,
        "hidden_bytes": hidden.numel() * element,
        "product_bytes": sum(recomputation.product_bytes(it, hidden) for it in blocks or [model]),
        "expert_parameters": sum(it.numel() for it in experts),
    }


def watch(journal: Journal, model: nn.Module, blocks: list[nn.Module]) -> None:
    first = blocks[0] if blocks else model
    # The model's own hook would miss the call in which use_spmd(auto=True) has found it.
    inner = first if blocks else next((it for it in model.children()), model)

    def report(_module: nn.Module, args: Any, kwargs: Any) -> None:
        hidden = next((it for it in tree_leaves((args, kwargs)) if is_xla(it) and it.dim()), None)
        if hidden is not None and torch.is_grad_enabled():
            journal.add("model", **_sizes(model, blocks, hidden))
            journal.end("probed")

    if any(it.requires_grad for it in model.parameters()):
        for module in {first, inner}:
            module.register_forward_pre_hook(report, with_kwargs=True)
