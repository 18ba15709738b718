"""The ops of `torch.ops.xla` that `import torch_xla` defines."""

import ast

import torch
from torch import Tensor

from podling.runtime.devices import is_xla
from podling.spmd import sharding
from podling.spmd.mesh import Mesh

library = torch.library.Library("xla", "FRAGMENT")


def _mark(t: Tensor, ids: list[int], shape: list[int], names: str, spec: str) -> Tensor:
    if is_xla(t):
        mesh = Mesh(ids, shape, ast.literal_eval(names))
        sharding.mark_sharding(t, mesh, ast.literal_eval(spec))
    return t


library.define(
    "dynamo_mark_sharding(Tensor input, int[] device_ids, int[] mesh_shape, str axis_names, "
    "str partition_spec) -> Tensor"
)
library.impl("dynamo_mark_sharding", _mark, "CompositeImplicitAutograd")
# A result always takes over the memory of the input that it replaces. The misspelling is the API's.
library.define("dynamo_set_buffer_donor_(Tensor t, bool should_donoate) -> Tensor")
library.impl("dynamo_set_buffer_donor_", lambda t, _: t, "CompositeImplicitAutograd")
