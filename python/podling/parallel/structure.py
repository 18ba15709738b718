"""What a model consists of: its repeated blocks, and the roles of their weights."""

import collections
import fnmatch
import re

import torch
from torch import nn

# Of the layers that end an attention or an MLP, and so take what is split.
_LAST_LAYERS = re.compile(r"(.*\.)?(o|out|down|c)_proj|(.*\.)?(proj|wo|w2|output\.dense)")
_HEAD_COUNTS = ("num_key_value_heads", "num_attention_heads", "num_heads", "n_head")


def _size(module: nn.Module) -> int:
    return sum(it.numel() for it in module.parameters())


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost siblings of one class that a list holds, such as a transformer's layers."""
    found: dict[str, nn.Module] = {}
    for prefix, parent in model.named_modules():
        if not isinstance(parent, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            continue
        if any(f"{prefix}.".startswith(f"{name}.") for name in found):
            continue
        children = {
            name: child
            for name, child in parent.named_children()
            if any(child.children())
            and _size(child)
            and type(child).forward is not nn.Module.forward
        }
        counts = collections.Counter(map(type, children.values()))
        for name, child in children.items():
            if counts[type(child)] > 1:
                found[f"{prefix}.{name}".lstrip(".")] = child
    return found


def caller(model: nn.Module, name: str) -> nn.Module:
    """The innermost module with a forward pass that is or holds the one of this name."""
    module = model.get_submodule(name)
    is_container = type(module).forward is nn.Module.forward
    return caller(model, name.rpartition(".")[0]) if name and is_container else module


def head_counts(model: nn.Module) -> dict[str, int]:
    """By the name of the attribute that gives each."""
    owners = [it for module in model.modules() for it in (module, vars(module).get("config"))]
    counts = ((name, getattr(it, name, None)) for it in owners for name in _HEAD_COUNTS)
    return {f"{name} = {count}": count for name, count in counts if type(count) is int}


def expert_weights(model: nn.Module) -> set[nn.Parameter]:
    """Those that stack all experts along their first dimension."""
    return {
        param
        for name, module in model.named_modules()
        if "expert" in f"{name.rpartition('.')[2]} {type(module).__name__}".lower()
        for param in module.parameters(recurse=False)
        if param.dim() > 1
    }


def _styles_of_transformers(model: nn.Module) -> dict[str, str]:
    return {
        f"{prefix}.{pattern}".lstrip("."): style
        for prefix, module in model.named_modules()
        for pattern, style in (getattr(module, "_tp_plan", None) or {}).items()
        if isinstance(style, str)
    }


def tensor_dimensions(model: nn.Module, blocks: dict[str, nn.Module]) -> dict[torch.Tensor, int]:
    """The dimension of each weight that tensor parallelism splits. A layer is split by its outputs,
    and the one that follows by its inputs, so that only their sum travels."""
    styles, dimensions = _styles_of_transformers(model), {}
    inside = {it for block in blocks.values() or [model] for it in block.modules()}
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear):
            continue
        style = next((it for key, it in styles.items() if fnmatch.fnmatchcase(name, key)), None)
        if style is None and not styles and layer in inside:
            is_last = layer.in_features > layer.out_features or _LAST_LAYERS.fullmatch(name)
            style = "rowwise" if is_last else "colwise"
        if "rowwise" in (style or ""):
            dimensions[layer.weight] = 1
        elif "colwise" in (style or ""):
            dimensions |= dict.fromkeys(layer.parameters(recurse=False), 0)
    return dimensions
