"""Importing this defines `dynamic_expand` and `dynamic_view` in `torch.ops.xla`. Each takes entry
`target_dim` of `size` from dimension `src_dim` of `src_tensor`."""

from collections.abc import Sequence

from torch import Tensor

from torch_xla._ops import library


def dynamic_expand(
    input: Tensor, size: Sequence[int], src_tensor: Tensor, src_dim: int, target_dim: int
) -> Tensor:
    size = list(size)
    size[target_dim] = src_tensor.shape[src_dim]
    return input.expand(size)


def dynamic_view(
    input: Tensor,
    size: Sequence[int],
    src_tensor: Tensor,
    src_dim: int,
    target_dim: int,
    mul_scaler: float,
) -> Tensor:
    size = list(size)
    size[target_dim] = src_tensor.shape[src_dim] * int(mul_scaler)
    return input.reshape(size)


# They are declared as views, so that an export keeps a write through one.
_ARGUMENTS = "Tensor(a) input, SymInt[] size, Tensor src_tensor, int src_dim, int target_dim"
library.define(f"dynamic_expand({_ARGUMENTS}) -> Tensor(a)")
library.define(f"dynamic_view({_ARGUMENTS}, float mul_scaler) -> Tensor(a)")
library.impl("dynamic_expand", dynamic_expand, "CompositeImplicitAutograd")
library.impl("dynamic_view", dynamic_view, "CompositeImplicitAutograd")
