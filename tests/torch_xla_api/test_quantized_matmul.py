"""Against a linear layer with the weight that the integers stand for."""

import pytest
import torch
import torch.nn.functional as F

from support.parity import compiled_modules, no_fallback
from torch_xla.experimental.xla_quantized_matmul import XlaQuantizedLinear


def weights(block_size):
    torch.manual_seed(0)
    w = torch.randint(-128, 128, (6, 16), dtype=torch.int8)
    scale, zero = torch.rand(2, 6, 1 if block_size == -1 else 16 // block_size) / 64
    whole = (w.view(6, scale.size(1), -1) * scale[..., None] - zero[..., None]).flatten(1)
    if block_size == -1:
        return (w, scale[:, 0], zero[:, 0]), whole
    return (w.T.reshape(-1, block_size, 6), scale.T, zero.T), whole


@pytest.mark.parametrize("block_size", [-1, 4])
def test_the_layer_and_its_gradient(block_size):
    parts, whole = weights(block_size)
    saved, layer = (XlaQuantizedLinear(16, 6, block_size=block_size) for _ in range(2))
    saved.load_quantized_weight(*parts)
    layer.to("xla").load_state_dict(saved.state_dict())
    x = torch.randn(2, 3, 16)
    with no_fallback():
        y = layer(moved := x.to("xla").requires_grad_())
        y.sum().backward()
    torch.testing.assert_close(y.cpu(), F.linear(x, whole))
    torch.testing.assert_close(moved.grad.cpu(), whole.sum(0).expand_as(x))


def test_quantized_activations_multiply_integers():
    (parts, whole), x = weights(-1), torch.randint(-127, 128, (2, 3, 16)) / 32
    x[..., 0], x[0, 0] = 127 / 32, 0  # so that int8 holds each row exactly
    with no_fallback(), compiled_modules() as modules:
        operands = [it.to("xla") for it in (x, *parts)]
        y = torch.ops.xla.quantized_matmul(*operands, quantize_activation=True).cpu()
    torch.testing.assert_close(y, F.linear(x, whole))
    assert any("dot_general" in line and "xi8>" in line for line in modules[0].splitlines())


def test_wrong_operands():
    (w, scale, zero), _ = weights(-1)
    for operands in [(w.float(), scale), (w.T, scale), (w, scale, zero[1:])]:
        with pytest.raises(AssertionError, match=r"int8 weight of shape \[6, 16\]"):
            XlaQuantizedLinear(16, 6).load_quantized_weight(*operands)
    with pytest.raises(AssertionError, match="block_size that divides 16"):
        XlaQuantizedLinear(16, 6, block_size=5)
