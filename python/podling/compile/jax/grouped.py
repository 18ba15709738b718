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


def _window(ends: Tensor, offset: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The first row of group `offset`, and from there the ends of `count` groups."""
    groups = torch.arange(count + 1, device=ends.device) + offset.reshape(())
    bounds = torch.nn.functional.pad(ends, (1, 0))[groups.clamp(max=len(ends))]
    return bounds[0], bounds[1:] - bounds[0]


def _roll(rows: Tensor, shift: Tensor) -> Tensor:
    return rows[(torch.arange(len(rows), device=rows.device) - shift) % len(rows)]


def gmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: Tiling = (512, 512, 512),
    group_offset: Tensor | None = None,
    transpose_rhs: bool = False,
) -> Tensor:
    """Multiplies each group of rows of `lhs` [m, k] by its own matrix of `rhs` [groups, k, n].
    With `group_offset`, `rhs` has only the matrices from that group on."""
    ends = _ends("gmm", lhs, rhs, group_sizes, 3)
    rhs = (rhs.mT if transpose_rhs else rhs).to(lhs.dtype)
    if group_offset is None:
        return torch._grouped_mm(lhs, rhs, ends)
    start, ends = _window(ends, group_offset, len(rhs))
    return _roll(torch._grouped_mm(_roll(lhs, -start), rhs, ends), start)


def tgmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: Tiling = (512, 512, 512),
    group_offset: Tensor | None = None,
    num_actual_groups: int | None = None,
) -> Tensor:
    """[groups, k, n]: each group of columns of `lhs` [k, m] times its rows of `rhs` [m, n]."""
    ends = _ends("tgmm", lhs, rhs, group_sizes, 2)
    if group_offset is not None:
        start, ends = _window(ends, group_offset, num_actual_groups or len(ends))
        lhs, rhs = _roll(lhs.T, -start).T, _roll(rhs, -start)
    return torch._grouped_mm(lhs, rhs.to(lhs.dtype), ends[:num_actual_groups])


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
