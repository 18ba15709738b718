"""Layers of one form, compiled once."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from functorch.compile import default_partition

from podling.compile.control import layers as loops
from torch_xla.experimental.scan import recomputes


def scan_layers(
    layers: Iterable[torch.nn.Module],
    input_data: Any,
    partition_fn: Callable[..., Any] = default_partition,
    is_layer_pure: bool = False,
) -> Any:
    """Apply the layers in turn, as one loop. A tuple is passed to each as its arguments."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(scan_layers)(layers, input_data, partition_fn)
    return loops.scan_layers(list(layers), input_data, recomputes(partition_fn))
