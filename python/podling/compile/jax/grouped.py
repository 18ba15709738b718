"""torch_xla's grouped products, served by `torch._grouped_mm`, which picks a TPU's kernel."""

import torch

from podling.runtime.devices import require_xla

Tensor = torch.Tensor
Tiling = tuple[int, int, int]


def _ends(op: str, lhs: Tensor, rhs: Tensor, sizes: Tensor, rank: int) -> Tensor:
    require_xla(op, lhs, rhs, sizes)
    if (lhs.dim(), rhs.dim(), sizes.dim()) != (2, rank, 1):
        raise ValueError(
            f"{op}: expected operands of 2, {rank} and 1 dimensions, but got the shapes "
            f"{[list(it.shape) for it in (lhs, rhs, sizes)]}."
        )
    return sizes.cumsum(0, dtype=torch.int32)


def gmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: Tiling = (512, 512, 512),
    *,
    transpose_rhs: bool = False,
) -> Tensor:
    """Multiplies each group of rows of `lhs` [m, k] by its own matrix of `rhs` [groups, k, n]."""
    ends = _ends("gmm", lhs, rhs, group_sizes, 3)
    return torch._grouped_mm(lhs, (rhs.mT if transpose_rhs else rhs).to(lhs.dtype), ends)


def tgmm(lhs: Tensor, rhs: Tensor, group_sizes: Tensor, tiling: Tiling = (512, 512, 512)) -> Tensor:
    """[groups, k, n]: each group of columns of `lhs` [k, m] times its rows of `rhs` [m, n]."""
    return torch._grouped_mm(lhs, rhs.to(lhs.dtype), _ends("tgmm", lhs, rhs, group_sizes, 2))


def gmm_backward(
    grad: Tensor, lhs: Tensor, rhs: Tensor, group_sizes: Tensor, tiling: Tiling = (512, 512, 512)
) -> tuple[Tensor, Tensor]:
    return gmm(grad, rhs, group_sizes, transpose_rhs=True), tgmm(lhs.T, grad, group_sizes)


class GMM:
    apply = staticmethod(gmm)  # which has its gradient already


def repeat_with_fixed_output_size(
    input: Tensor, repeats: Tensor, total_repeat_length: int
) -> Tensor:
    """`repeat_interleave`, cut to a length or filled up to it with the last element."""
    if input.dim() != 1 or input.shape != repeats.shape:
        raise ValueError(
            "repeat_with_fixed_output_size: expected two vectors of one length, but got the shapes "
            f"{list(input.shape)} and {list(repeats.shape)}."
        )
    positions = torch.arange(total_repeat_length, device=input.device)
    owners = torch.searchsorted(repeats.cumsum(0), positions, right=True)
    return input[owners.clamp(max=len(input) - 1)]
