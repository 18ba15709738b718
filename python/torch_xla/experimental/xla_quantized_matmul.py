"""Products with int8 weights. Importing this defines `torch.ops.xla.quantized_matmul`.

As in PyTorch/XLA, a wrong shape or dtype is an AssertionError.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_library = torch.library.Library("xla", "FRAGMENT")
_library.define(
    "quantized_matmul(Tensor x, Tensor w, Tensor scale, Tensor? zero_point=None, "
    "int? block_size=-1, bool? int4_weight=False, bool? quantize_activation=False) -> Tensor"
)


def _shapes(inputs: int, outputs: int, block_size: int) -> tuple[list[int], list[int]]:
    """Of the weight, and of its scale and zero point."""
    if block_size == -1:
        return [outputs, inputs], [outputs]
    if block_size < 1 or inputs % block_size:
        raise AssertionError(
            f"quantized_matmul: expected a block_size that divides {inputs}, or -1 for one scale "
            f"for each output, but got {block_size}."
        )
    return [inputs // block_size, block_size, outputs], [inputs // block_size, outputs]


def _check(
    inputs: int, outputs: int, block_size: int, w: Tensor, scale: Tensor, zero_point: Tensor | None
) -> None:
    weight, factor = _shapes(inputs, outputs, block_size)
    found = [list(it.shape) for it in (w, scale, zero_point) if it is not None]
    if w.dtype != torch.int8 or found != [weight, factor, factor][: len(found)]:
        raise AssertionError(
            f"quantized_matmul: expected an int8 weight of shape {weight}, with a scale and any "
            f"zero point of shape {factor}, but got {w.dtype} and the shapes {found}."
        )


def quantized_matmul(
    x: Tensor,
    w: Tensor,
    scaler: Tensor,
    zero_point: Tensor | None = None,
    block_size: int | None = -1,
    int4_weight: bool | None = False,
    quantize_activation: bool | None = False,
) -> Tensor:
    """A linear layer with the weight `w * scaler - zero_point`. An int4 weight is held as int8."""
    block_size = -1 if block_size is None else block_size
    _check(x.size(-1), scaler.size(-1) if scaler.dim() else 1, block_size, w, scaler, zero_point)
    if block_size != -1:
        if quantize_activation:
            raise AssertionError("quantized_matmul: quantize_activation needs block_size=-1.")
        weight = w * scaler[:, None] - (0 if zero_point is None else zero_point[:, None])
        dtype = torch.promote_types(x.dtype, weight.dtype)
        return x.to(dtype) @ weight.flatten(0, 1).to(dtype)
    dtype = torch.promote_types(x.dtype, scaler.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    if quantize_activation:
        step = x.abs().amax(-1, keepdim=True).to(wide) / 127
        levels = (x / step.where(step > 0, 1)).round().to(torch.int8)
        product = torch._int_mm(levels.reshape(-1, x.size(-1)), w.T)
        result, x = product.view(*x.shape[:-1], len(w)) * step * scaler, levels * step
    else:
        # Before they are scaled, the sums overflow float16.
        x = x.to(wide) if x.dtype == torch.float16 else x
        result = F.linear(x, w.to(x.dtype)) * scaler
    if zero_point is not None:
        result = result - x.sum(-1, keepdim=True, dtype=wide) * zero_point
    return result.to(dtype)


quantized_matmul_xla = quantized_matmul
_library.impl("quantized_matmul", quantized_matmul, "CompositeImplicitAutograd")


class XlaQuantizedLinear(nn.Module):
    """A linear layer with no bias, whose weight `load_quantized_weight` gives."""

    weight: Tensor
    weight_scaler: Tensor
    zero_point: Tensor | None

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        is_symmetric: bool = False,
        block_size: int = -1,
        int4_weight: bool = False,
        quantize_activation: bool = False,
    ) -> None:
        super().__init__()
        self.input_dim, self.output_dim, self.block_size = input_dim, output_dim, block_size
        self.is_symmetric, self.int4_weight = is_symmetric, int4_weight
        self.quantize_activation = quantize_activation
        weight, factor = _shapes(input_dim, output_dim, block_size)
        self.register_buffer("weight", torch.zeros(weight, dtype=torch.int8))
        self.register_buffer("weight_scaler", torch.zeros(factor))
        self.register_buffer("zero_point", None if is_symmetric else torch.zeros(factor))

    def load_quantized_weight(
        self, weight: Tensor, weight_scaler: Tensor, zero_point: Tensor | None = None
    ) -> None:
        _check(self.input_dim, self.output_dim, self.block_size, weight, weight_scaler, zero_point)
        self.weight, self.weight_scaler, self.zero_point = weight, weight_scaler, zero_point

    def forward(self, x: Tensor) -> Tensor:
        options = self.block_size, self.int4_weight, self.quantize_activation
        return quantized_matmul(x, self.weight, self.weight_scaler, self.zero_point, *options)
