"""Under a plan, each device runs the experts for its own tokens, or its own experts for all."""

import copy
import re

import pytest
import torch
from torch.nn.utils import parametrize

import podling
import torch_xla
import torch_xla.distributed.spmd as xs
from podling import Plan
from podling.spmd.manual_sharding import to_global, to_local
from spmd.test_plans import language_model, token_loss
from support.jobs import Job
from support.parity import compiled_modules, no_fallback

pytestmark = pytest.mark.long
eight = Job(__file__, "spmd", 8)


def mixtral(**options):
    return language_model("Mixtral", num_local_experts=8, num_key_value_heads=2, **options)


def compare(model, plan, loss_of=token_loss, **tolerances):
    """Returns the program."""
    reference = copy.deepcopy(model)
    (expected := loss_of(reference, 0, "cpu")).backward()
    podling.parallelize(model, plan)
    with compiled_modules() as modules, no_fallback():
        (actual := loss_of(model, 0, "xla")).backward()
        torch_xla.sync(wait=True)
    found, wanted = ([it.grad for it in one.parameters()] for one in (model, reference))
    torch.testing.assert_close(
        [actual, found], [expected, wanted], check_device=False, **tolerances
    )
    return "".join(modules)


def layer_loss(ids):
    """Of the experts alone, with these chosen."""
    generator = torch.Generator().manual_seed(0)
    hidden, scores = (torch.randn(len(ids), it, generator=generator) for it in (32, 2))

    def loss(experts, _, device):
        return experts(hidden.to(device), ids.to(device), scores.to(device)).square().sum()

    return loss


def experts():
    return mixtral(initializer_range=0.2).model.layers[0].mlp.experts


@eight
def test_no_device_sorts_all_tokens():
    for plan, most in (Plan(), 32), (Plan(expert=2, tensor=2), 64):
        program = compare(mixtral(num_hidden_layers=1), plan)
        sorts = re.findall(r"is_stable = true\} : \(tensor<(\d+)x\w+>", program)
        assert max(map(int, sorts)) == most


@eight
def test_recomputed_activations_stay_split_by_their_batch():
    for model in language_model(), mixtral():
        program = compare(model, Plan(recompute="all"))
        assert re.search(r'\[\{"a0", \?\}, \{\?\}, \{\?\}\].*8x16x32', program)
        assert not re.search(r'\[\{\?\}, \{\?\}, \{"a0", \?\}\].*8x16x32', program)


@eight
def test_a_check_that_fails_on_one_device_is_raised():
    mesh = xs.get_1d_mesh("x")
    ids = to_local(torch.tensor([0, 1, 2, 3, 0, 1, 9, 3]).to("xla"), mesh, ("x",))
    found = to_global(torch.arange(4.0).to("xla")[ids], mesh, ("x",))
    with pytest.raises(IndexError):
        found.cpu()


@eight
def test_no_token_is_dropped_however_they_are_routed():
    even = torch.arange(256).view(128, 2) % 8
    for ids in even, even % 2, torch.full_like(even, 7), even[:3]:
        compare(experts(), Plan(expert=4), layer_loss(ids), rtol=1e-4, atol=1e-4)


@eight
def test_in_a_loop_and_recomputed():
    compare(mixtral(num_hidden_layers=3), Plan(expert=8, loop=True, recompute="all"))
    compare(mixtral(), Plan(expert=4, context=2, recompute="cheap"))


@eight
def test_experts_with_biases_or_frozen():
    options = {"num_local_experts": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    compare(language_model("GptOss", head_dim=8, **options), Plan(expert=4))
    frozen = mixtral(num_hidden_layers=1)
    frozen.model.layers[0].mlp.experts.requires_grad_(False)
    compare(frozen, Plan(expert=2))


@eight
def test_weights_that_are_parametrized_later_as_by_peft():
    def loss(module, step, device):
        parametrize.register_parametrization(module, "down_proj", torch.nn.Tanh())
        return layer_loss(torch.arange(256).view(128, 2) % 3)(module, step, device)

    compare(experts(), Plan(expert=4), loss, rtol=1e-4, atol=1e-4)


@eight
def test_under_autocast_and_in_generation():
    def narrow_loss(model, step, device):
        with torch.autocast(device, torch.bfloat16):
            return token_loss(model, step, device)

    reference = mixtral(num_hidden_layers=1)
    model = podling.parallelize(copy.deepcopy(reference), Plan(expert=4))
    (loss := narrow_loss(model, 0, "xla")).backward()
    assert loss.item() == pytest.approx(token_loss(reference, 0, "cpu").item(), abs=2**-8)
    prompt = torch.tensor([[5, 6, 7]])
    expected = reference.eval().generate(prompt, max_new_tokens=4)
    assert model.eval().generate(prompt.to("xla"), max_new_tokens=4).cpu().equal(expected)
