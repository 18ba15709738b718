"""FlexAttention on xla, as ordinary ops that autograd differentiates and XLA fuses.

PyTorch's own unfused form would trace `score_mod` again at every call that needs a gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch.overrides import TorchFunctionMode

from podling.integrations.import_hooks import on_import, patch

Mod = Callable[..., torch.Tensor]

_AUTOCAST: Any = torch._C._parse_dispatch_key("AutocastXLA")  # the enum lacks this name


class _IndexOnDevice(TorchFunctionMode):
    """`bias[head]` would read a 0-d index on the host, which vmap cannot do."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is not torch.Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        tensor, index = args
        entries = index if isinstance(index, tuple) else (index,)
        are_numbers = all(isinstance(it, torch.Tensor | int) for it in entries)
        if not (are_numbers and any(map(torch.is_tensor, entries))):
            return tensor[index]
        as_tensor = functools.partial(torch.full, (), device=tensor.device)
        return torch.ops.aten.index(
            tensor, [as_tensor(it) if isinstance(it, int) else it for it in entries]
        )


def _at_every_score(mod: Mod, scores: torch.Tensor, takes_score: bool) -> torch.Tensor:
    """`mod` takes a score if it wants one, then a batch, a head, a query and a key."""
    for axis in reversed(range(4)):
        dims = [0 if it == axis else None for it in range(4)]
        mod = torch.vmap(mod, (*[0] * takes_score, *dims))
    places = [torch.arange(it, dtype=torch.int32, device=scores.device) for it in scores.shape]
    with _IndexOnDevice():
        return mod(*[scores] * takes_score, *places)


def _in_listed_blocks(
    counts: torch.Tensor, indices: torch.Tensor, block: tuple[int, int], shape: torch.Size
) -> torch.Tensor:
    """For each score, whether its row of blocks lists its block among the first `counts`."""

    def arange(size: int) -> torch.Tensor:
        return torch.arange(size, device=indices.device)

    counted = arange(indices.shape[-1]) < counts[..., None]
    matches = indices[..., None] == arange(-(-shape[3] // block[1]))
    listed = (matches & counted[..., None]).any(-2)
    listed = listed[(None,) * (4 - listed.dim())]
    for axis in (0, 1):  # as in PyTorch's kernels, a mask for fewer rows or heads repeats
        if listed.shape[axis] not in (1, shape[axis]):
            listed = listed.index_select(axis, arange(shape[axis]) % listed.shape[axis])
    for axis, size in zip((2, 3), block, strict=True):
        # Without a BlockMask there is one block, of a billion tokens.
        listed = listed.repeat_interleave(min(size, shape[axis]), axis).narrow(axis, 0, shape[axis])
    return listed


def _visible(
    scores: torch.Tensor, block_mask: tuple[Any, ...], captured: tuple[Any, ...]
) -> torch.Tensor:
    counts, indices, full_counts, full_indices = block_mask[2:6]
    block, mask_mod = block_mask[-3:-1], block_mask[-1]
    visible = _at_every_score(lambda *place: mask_mod(*place, *captured), scores, False)
    visible = visible & _in_listed_blocks(counts, indices, block, scores.shape)
    if full_counts is None:
        return visible
    return visible | _in_listed_blocks(full_counts, full_indices, block, scores.shape)


def _laid_out_like(out: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Callers transpose the heads back and take a view, as PyTorch's kernels allow."""
    order = [*sorted(range(3), key=query.stride, reverse=True), 3]
    return out.permute(order).contiguous().permute([*map(order.index, range(4))])


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Mod,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_captured: tuple[Any, ...] = (),
    mask_captured: tuple[Any, ...] = (),
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The output, and of each row of scores the logsumexp and the maximum."""
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (it.repeat_interleave(query.shape[1] // it.shape[1], 1) for it in (key, value))
    scores = query.to(wide) @ key.to(wide).mT * scale
    changed = _at_every_score(lambda *place: score_mod(*place, *score_captured), scores, True)
    scores = changed.to(wide).masked_fill(~_visible(scores, block_mask, mask_captured), -math.inf)

    largest = scores.detach().amax(-1, keepdim=True)
    is_empty = largest == -math.inf  # such a row gives zeros, and no NaN in any gradient
    weights = (scores - largest.masked_fill(is_empty, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(is_empty, 1)
    out = (weights / total).to(query.dtype) @ value.to(query.dtype)
    # The caller takes both to be of base 2, unless it has asked for FlashAttention's kernel.
    unit = 1 if kernel_options.get("BACKEND") == "FLASH" else math.log(2)
    lse, largest = (it.squeeze(-1) / unit for it in (total.log() + largest, largest))
    return _laid_out_like(out, query), lse, largest


def _autocast(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    dtype = torch.get_autocast_dtype("xla")
    query, key, value = (
        it if it.dtype == torch.float64 else it.to(dtype) for it in (query, key, value)
    )
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
        return _attend(query, key, value, *rest)


def _register_kernels(module: Any) -> None:
    operator = module.flex_attention_hop
    operator.py_impl(_AUTOCAST)(_autocast)
    operator.py_impl(DispatchKey.AutogradXLA)(_attend)
    operator.py_impl(DispatchKey.XLA)(_attend)  # inference mode leaves out autograd


@patch("torch.nn.attention.flex_attention", "_validate_device")
def _accept_xla(original: Callable[..., None], query: torch.Tensor, *others: torch.Tensor) -> None:
    if query.device.type != "xla":
        original(query, *others)


on_import("torch.nn.attention.flex_attention", _register_kernels)
