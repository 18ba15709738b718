"""What the models of this process call their parameters, for reports that are handed no model."""

import gc
from collections.abc import Iterator

import torch

from podling.runtime.devices import is_xla


def named_parameters() -> Iterator[tuple[str, torch.Tensor]]:
    """Those on xla, the largest model's first."""
    modules = [it for it in gc.get_objects() if issubclass(type(it), torch.nn.Module)]
    modules = [it for it in modules if "_modules" in vars(it)]
    inner = {id(child) for module in modules for child in module.children()}
    models = [list(it.named_parameters()) for it in modules if id(it) not in inner]
    for model in sorted(models, key=len, reverse=True):
        yield from ((name.replace("_orig_module.", ""), it) for name, it in model if is_xla(it))
