"""A plan's loop over blocks gives the model's own results, or says why it does not run."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import podling
import torch_xla
from podling import Plan
from spmd.test_plans import language_model
from support.jobs import Job
from support.parity import compiled_modules, no_fallback

pytestmark = pytest.mark.long

four = Job(__file__, "spmd", 4)
X = torch.linspace(-1, 1, 64, dtype=torch.float64).view(8, 8)


class Block(nn.Module):
    def __init__(self, index, effect=None):
        super().__init__()
        self.linear, self.index, self.effect = nn.Linear(8, 8).double(), index, effect
        self.seen = []

    def forward(self, x, scale=1.0):
        y = x + self.linear(x).tanh() * scale
        return self.effect(self, y) if self.effect else y


class Model(nn.Module):
    def __init__(self, run=None, effect=None, depth=6):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.run = nn.ModuleList(Block(i, effect) for i in range(depth)), run

    def forward(self, x):
        return (self.run or in_turn)(self.blocks, x)


def in_turn(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def compare(model, loss=lambda model, device: model(X.to(device)).square().mean(), **plan):
    """Returns how many loops the program has, and the warnings."""
    reference = copy.deepcopy(model)
    (expected := loss(reference, "cpu")).backward()
    podling.parallelize(model, Plan(loop=True, **plan))
    with warnings.catch_warnings(record=True) as caught, compiled_modules() as modules:
        warnings.simplefilter("always")
        with no_fallback():
            (actual := loss(model, "xla")).backward()
            torch_xla.sync(wait=True)
    found, wanted = ([it.grad for it in one.parameters()] for one in (model, reference))
    torch.testing.assert_close([actual, found], [expected, wanted], check_device=False)
    return "".join(modules).count("stablehlo.while"), " ".join(str(it.message) for it in caught)


@four
def test_the_models_own_loop_becomes_one_for_each_pass():
    assert compare(Model()) == (2, "")
    assert compare(nn.Sequential(*Model(depth=5).blocks), recompute="all") == (2, "")
    assert compare(Model(), recompute=["all"] * 3 + ["cheap"] * 3) == (4, "")


@four
def test_blocks_may_give_tuples():
    def run(blocks, x):
        for block in blocks:
            x, _ = block(x)
        return x

    assert compare(Model(run, lambda _, y: (y, None), depth=4)) == (2, "")


@four
def test_a_block_may_parametrize_a_weight_for_one_call():
    def as_peft_does(block, y):
        parametrize.register_parametrization(block.linear, "bias", nn.Tanh())
        y = block.linear(y)
        parametrize.remove_parametrizations(block.linear, "bias", leave_parametrized=False)
        return y

    model = Model(effect=as_peft_does)
    assert compare(model) == (2, "")
    assert not [*model.buffers()]


@four
def test_a_result_that_the_model_keeps_ends_a_loop():
    def skipping(blocks, x):
        middle = in_turn(blocks[:3], x)
        return in_turn(blocks[3:], middle) * middle

    loops, text = compare(Model(skipping))
    assert (loops, "uses what comes between them" in text) == (4, True)


@four
def test_what_cannot_be_a_loop_is_named_and_right():
    def between(blocks, x):
        for block in blocks:
            x = block(x) / 2
        return x

    def scaled(blocks, x):
        for i, block in enumerate(blocks):
            x = block(x, scale=i)
        return x

    def checkpointed(blocks, x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    def counts(block, y):
        block.index += 1
        return y

    def notes(block, y):
        block.seen.append(y)
        return y

    hooked, counting, noting = Model(), Model(effect=counts), Model(effect=notes)
    for block in hooked.blocks:
        block.linear.register_forward_hook(lambda _layer, _args, y: 2 * y)
    for model, reason in [
        (Model(between), "uses what comes between them"),
        (Model(scaled), "varies their arguments"),
        (Model(checkpointed), "checkpoints them itself"),
        (Model(effect=lambda block, y: y * block.index), "has index=1, but there it is 0"),
        (Model(effect=lambda _, y: y * y.max().item()), "cannot be traced"),
        (Model(effect=lambda _, y: y * bool(torch.rand(()) < 2)), "random numbers on the host"),
        (hooked, "has a hook"),
        (counting, "change their attribute `index`"),
        (noting, "change their attribute `seen`"),
    ]:
        loops, text = compare(model, recompute="none")
        assert (loops, reason in text) == (0, True), text
    assert [it.index for it in counting.blocks] == [1, 2, 3, 4, 5, 6]
    assert [len(it.seen) for it in noting.blocks] == [1] * 6


@four
def test_what_a_loop_cannot_follow_raises():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: 2 * x)

    def writes(blocks, x):
        y = in_turn(blocks, x := x.clone())
        x.zero_()
        return y

    for run, text in [
        (lambda blocks, x: Double.apply(in_turn(blocks, x)), "straight into an autograd.Function"),
        (writes, "writes to a block's argument"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            podling.parallelize(Model(run), Plan(loop=True))(X.to("xla")).sum().backward()


@four
def test_transformers_hidden_states_and_padding():
    ids = torch.arange(128).view(8, 16) % 96
    mask = (torch.arange(16) < torch.arange(9, 17)[:, None]).long()

    def padded(model, device):
        given = ids.to(device)
        return model(input_ids=given, attention_mask=mask.to(device), labels=given).loss

    def of_all_layers(model, device):
        result = model(input_ids=ids.to(device), labels=ids.to(device), output_hidden_states=True)
        return result.loss + sum(it.square().mean() for it in result.hidden_states)

    assert compare(language_model(num_hidden_layers=4), padded) == (2, "")
    assert compare(language_model(num_hidden_layers=4), of_all_layers)[0] == 0


@four
def test_a_copy_loops_too_and_a_step_may_be_captured():
    def train(model, device, wrap):
        optimizer = torch.optim.Adam(model.parameters())

        @wrap
        def step(x):
            optimizer.zero_grad()
            for half in x.chunk(2):
                model(half).square().mean().backward()
            optimizer.step()

        for i in range(6):
            step((X * i).to(device))
        return model.eval()(X.to(device)).cpu()

    model = copy.deepcopy(podling.parallelize(Model(), Plan(loop=True)))
    with compiled_modules() as modules:
        actual = train(model, "xla", podling.capture)
    assert "stablehlo.while" in modules[0]
    torch.testing.assert_close(actual, train(Model(), "cpu", lambda it: it))


@four
def test_dropout_draws_what_the_unrolled_blocks_draw():
    def gradient(loop):
        model = Model(effect=lambda _, y: nn.functional.dropout(y))
        podling.parallelize(model, Plan(loop=loop, recompute="all"))(X.to("xla")).sum().backward()
        return model.blocks[0].linear.weight.grad.cpu()

    torch.testing.assert_close(gradient(True), gradient(False))
