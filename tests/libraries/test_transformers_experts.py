"""Transformers' mixtures of experts, with their default arguments."""

import copy

import pytest
import torch

import torch_xla
from support.parity import compiled_modules, compiles, no_fallback, no_host_read
from support.tiny_text import SIZES
from torch_xla.debug import metrics

pytestmark = pytest.mark.long
QWEN = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
}


def twins(kind, **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **EXPERTS[kind], num_key_value_heads=1, **options)
    model = AutoModelForCausalLM.from_config(config)
    return model, copy.deepcopy(model).to("xla")


def steps(model, count, is_padded):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for seed in range(count):
        ids = torch.randint(1, 64, (2, 32), generator=torch.Generator().manual_seed(seed))
        batch = {"input_ids": ids, "labels": ids}
        if is_padded:
            ids[0, 20 + seed :] = 0
            batch |= {"attention_mask": ids.ne(0).long(), "labels": ids.masked_fill(ids == 0, -100)}
        loss = model(**{name: it.to(model.device) for name, it in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


@pytest.mark.parametrize(("balances", "is_padded"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize("kind", EXPERTS)
def test_a_step_is_one_program_with_no_read(kind, balances, is_padded):
    on_cpu, model = twins(kind, output_router_logits=balances, router_aux_loss_coef=0.5)
    torch_xla.sync(wait=True)
    compiled, runs = compiles(), (metrics.metric_data("ExecuteTime") or [0])[0]
    with no_fallback(), no_host_read():
        losses = list(steps(model, 4, is_padded))
        torch_xla.sync(wait=True)
    assert compiles() - compiled == 1
    assert metrics.metric_data("ExecuteTime")[0] - runs == 4
    expected = list(steps(on_cpu, 4, is_padded)), on_cpu.state_dict()
    torch.testing.assert_close((losses, model.state_dict()), expected, check_device=False)


@pytest.mark.parametrize("kind", EXPERTS)
def test_generation_is_steady(kind):
    # As a model is left by training with the auxiliary loss.
    on_cpu, model = (it.eval() for it in twins(kind, output_router_logits=kind == "mixtral"))
    for length, at_most in (5, 4), (19, 0):
        ids = torch.randint(3, 64, (2, length))
        with no_fallback(), compiled_modules() as modules:
            actual = model.generate(ids.to("xla"), max_new_tokens=16)
        assert actual.tolist() == on_cpu.generate(ids, max_new_tokens=16).tolist()
        assert len(modules) <= at_most
