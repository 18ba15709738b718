"""The JAX side of a row is only a fair measure if it does what the PyTorch side does."""

import dataclasses
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from podling.dry_run.cost import cost_of
from programs import sides, torch_models
from programs.rows import ROWS

jax = pytest.importorskip("jax")
from programs.jax_layers import Layout  # noqa: E402
from programs.jax_step import step_of  # noqa: E402


def on_one_device(name, length=None):
    row = dataclasses.replace(ROWS[name], layout="one").resized(None, length, tiny=True)
    # For a TPU, JAX keeps ragged_dot as one op.
    return row, step_of(row, Layout(row, jax.devices("cpu"), "tpu"))


def grouped_flops(left, right, *_, out_shape, **__):
    return 2 * math.prod(left) * right[-1]


@pytest.mark.parametrize("name", ["llama-padded", "experts", "vit-fsdp", "xlmr", "resnet-replicas"])
def test_both_sides_have_the_same_weights_and_arithmetic(name):
    row, step = on_one_device(name)
    model = torch_models.model_of(row)
    weights = sum(weight.size for weight in jax.tree.leaves(step.state[0]))
    assert weights == sum(weight.numel() for weight in model.parameters())

    formulas = {torch.ops.aten._grouped_mm: grouped_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with sdpa_kernel(SDPBackend.MATH), counter:
        torch_models.loss_of(row, model, torch_models.random_batch(row, row.batch)).backward()
    flops = cost_of(step.lower("tpu").as_text("hlo"), sides.rates_of("v5e")).flops
    assert flops == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_a_tpu_gets_splash_attention_forward_and_backward():
    _, step = on_one_device("llama-padded", length=256)
    assert step.lower("tpu").as_text().count("@tpu_custom_call") == 3
