"""Transformers' generate with a static cache."""

import copy

import pytest
import torch

import torch_xla.core.xla_model as xm
from support.parity import compiled_modules, no_fallback

pytestmark = pytest.mark.long
IDS = torch.tensor([[0, 0, 5, 9, 3], [7, 2, 8, 4, 6]])
STATIC = {"cache_implementation": "static", "max_new_tokens": 64, "pad_token_id": 0}


@pytest.fixture(scope="module")
def models():
    import transformers

    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 80}
    config = transformers.GPT2Config(
        **sizes, bos_token_id=1, eos_token_id=None, initializer_range=0.5
    )
    model = transformers.GPT2LMHeadModel(config).double().eval()
    return model, copy.deepcopy(model).to("xla")


@pytest.mark.parametrize(
    "options",
    [{}, {"repetition_penalty": 1.5, "eos_token_id": 49, "min_new_tokens": 64}, {"num_beams": 2}],
)
def test_64_tokens_take_at_most_four_programs(models, options):
    def generate(model):
        ids, mask = IDS.to(model.device), (IDS != 0).long().to(model.device)
        return model.generate(ids, attention_mask=mask, **STATIC, **options)

    with no_fallback(), compiled_modules() as modules:
        actual = generate(models[1])
    assert actual.is_xla
    assert actual.tolist() == generate(models[0]).tolist()
    assert actual.shape[1] == IDS.shape[1] + 64
    assert len(modules) <= 4


def test_sampling_follows_the_generator_of_the_device(models):
    def sample():
        options = {"do_sample": True, "return_dict_in_generate": True, "output_scores": True}
        result = models[1].generate(input_ids=IDS[1:].to("xla"), **STATIC, **options)
        assert result.sequences.is_xla
        assert result.scores[-1].is_xla
        return result.sequences.tolist()

    host = torch.get_rng_state()
    xm.set_rng_state(3)
    with compiled_modules() as modules:
        first = sample()
    assert len(modules) <= 4
    assert sample() != first
    xm.set_rng_state(3)
    assert sample() == first
    assert torch.equal(torch.get_rng_state(), host)


def test_a_processor_of_the_caller_gets_tensors_on_the_device(models):
    bonus = 1000 * (torch.arange(50) == 7).to("xla")
    options = {**STATIC, "max_new_tokens": 2, "logits_processor": [lambda _, x: x + bonus]}
    assert models[1].generate(IDS[1:].to("xla"), **options)[0, -2:].tolist() == [7, 7]
