"""Transformers renames and joins many checkpoints' tensors as it loads them, such as experts'."""

import copy
import functools
import importlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn


@dataclass
class Conversion:
    """Makes one or more of the model's tensors from some that are stored."""

    model: Any
    converter: Any
    target: str
    sources: list[tuple[str, str]] = field(default_factory=list)  # each with its pattern

    def run(self, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources:
            converter.add_tensor(self.target, name, pattern, functools.partial(read, name))
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: it[0] if isinstance(it, list) else it for name, it in made.items()}


def conversions(model: nn.Module, names: Iterable[str]) -> tuple[dict[str, str], list[Conversion]]:
    """The stored names that only differ from the model's, by the latter, and what joins others."""
    if not (hasattr(model, "_init_weights") and hasattr(model, "base_model_prefix")):
        return {}, []
    if not find_spec("transformers.conversion_mapping"):  # it came with Transformers 5
        return {}, []
    mapping = importlib.import_module("transformers.conversion_mapping")
    loading = importlib.import_module("transformers.core_model_loading")
    transforms = mapping.get_model_conversion_mapping(model)
    renamings = [it for it in transforms if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in transforms if isinstance(it, loading.WeightConverter)]
    by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
    own = model.state_dict(keep_vars=True)
    renamed: dict[str, str] = {}
    joined: dict[str, Conversion] = {}
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(
            name, renamings, converters, model.base_model_prefix, own
        )
        if pattern is None:
            renamed[target] = name
        elif target in own:
            found = joined.setdefault(target, Conversion(model, by_pattern[pattern], target))
            found.sources.append((name, pattern))
    return renamed, list(joined.values())
