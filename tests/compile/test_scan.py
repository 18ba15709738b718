"""scan and scan_layers: the values of a loop in Python, from one loop in the program."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import podling
import torch_xla
from support.parity import assert_parity, compiled_modules, compiles, no_fallback, no_host_read
from torch_xla.distributed.fsdp import checkpoint_module
from torch_xla.experimental.gradient_accumulation import gradient_accumulation
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers

long = pytest.mark.long


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def unrolled(fn, carry, xs, **_):
    ys = []
    for i in range(len(tree_leaves(xs)[0])):
        carry, y = fn(carry, tree_map(lambda x, i=i: x[i], xs))
        ys.append(y)
    return carry, tree_map(lambda *it: None if it[0] is None else torch.stack(it), *ys)


def loop(fn, init, xs, **options):
    """On the CPU it is the definition."""
    return (scan if tree_leaves(xs)[0].is_xla else unrolled)(fn, init, xs, **options)


def randn(*shape):
    return torch.randn(shape, requires_grad=True)


def own_partition(joint_module, joint_inputs, *, num_fwd_outputs):
    raise AssertionError


def assert_same_state(ours, theirs, **tolerances):
    def state(model):
        return model.state_dict(), [it.grad for it in model.parameters()]

    torch.testing.assert_close(state(ours), state(theirs), check_device=False, **tolerances)


@pytest.mark.parametrize("options", [{}, pytest.param({"partition_fn": own_partition}, marks=long)])
def test_a_recurrence_with_gradients_for_what_it_closes_over(options):
    def recur(xs, weight):
        doubled = weight * 2  # which also follows from the other

        def cell(state, x):
            h = torch.tanh(state["h"] @ weight + x["in"] @ doubled)
            return {"n": state["n"] + 1, "h": h}, (h.sum(0), None, h.argmax())

        init = {"h": xs.new_zeros(2, 3), "n": xs.new_zeros((), dtype=torch.int64)}
        state, (sums, _, places) = loop(cell, init, {"in": xs}, **options)
        return state["h"], state["n"], sums, places

    with compiled_modules() as modules:
        assert_parity(recur, randn(7, 2, 3), randn(3, 3))
    assert sum(it.count("stablehlo.while") for it in modules) == 2
    assert sum(it.count("stablehlo.tanh") for it in modules) <= 2


def test_numbers_and_closed_over_tensors_are_never_stale():
    xs = torch.ones(3, 11).to("xla")
    for step in range(2, 6):
        bias = torch.full((11,), float(step)).to("xla")
        if step == 3:
            before = compiles()
        with no_host_read(), no_fallback():
            fn = lambda c, x: (c + x * (step + 0.5) + bias, None)  # noqa: B023, E731
            total, _ = scan(fn, torch.zeros(11).to("xla"), xs, is_fn_pure=True)
        assert total.tolist() == [3 * (2 * step + 0.5)] * 11
    assert compiles() == before


@long
def test_loops_nest_and_index_by_their_rows():
    def twice(xs, table, places):
        def outer(c, row):
            x, i = row
            c, ys = loop(lambda c, x: ((c * x + table[i]).sin(), c), c, x)
            c = c.clone()
            c[i] += 1
            return c, ys[:, i]

        return loop(outer, xs.new_ones(4), (xs, places))

    assert_parity(twice, randn(3, 5, 4), randn(4, 4), torch.tensor([3, 0, -1]))


@long
@pytest.mark.parametrize("count", [0, 1])
def test_short_loops_and_empty_tensors(count):
    xs = torch.ones(count, 2).to("xla"), torch.ones(count, 0).to("xla")
    (total, nothing), ys = scan(
        lambda c, x: ((c[0] + x[0], c[1] * 2), x[1] + 1), (xs[0].sum(0), xs[1].sum(0)), xs
    )
    assert (total.tolist(), nothing.shape, ys.shape) == ([2 * count] * 2, (0,), (count, 0))


@long
def test_writes_reach_the_rows_and_what_it_closes_over():
    def write(xs, log):
        def step(c, x):
            x.mul_(2)
            log[1:] += c
            return c.add_(x.sum()), None

        return loop(step, xs.new_ones(()), xs)[0], xs, log

    assert_parity(write, torch.randn(3, 2), torch.zeros(4))


@long
@pytest.mark.parametrize("how", ["plain", "partition", "inner checkpoint", "outer checkpoint"])
def test_dropout_draws_what_a_python_loop_would(how):
    def layer(c, x):
        return F.dropout(c + x, 0.5).sin() * F.dropout(x, 0.25)

    def run(how, loop):
        torch.manual_seed(1)
        xs = torch.ones(4, 64).to("xla").requires_grad_()
        call = functools.partial(checkpoint, use_reentrant=False)
        step = functools.partial(call, layer) if how == "inner checkpoint" else layer
        options = {"partition_fn": own_partition} if how == "partition" else {}
        whole = functools.partial(loop, lambda c, x: (y := step(c, x), y), xs[0] * 0, **options)
        _, ys = call(whole, xs) if how == "outer checkpoint" else whole(xs)
        ys.sum().backward()
        return ys.detach().cpu(), xs.grad.cpu(), torch.rand(3, device="xla").cpu()

    ours = run(how, scan)
    assert len({tuple((row == 0).tolist()) for row in ours[0]}) == 4
    torch.testing.assert_close(ours, run("plain", unrolled))


@long
def test_a_bad_index_in_any_round_raises_and_changes_nothing():
    table, total = torch.ones(3, 2).to("xla"), torch.zeros(2).to("xla")
    ids = torch.tensor([[0], [3], [1]]).to("xla")
    total += scan(lambda c, i: (c + F.embedding(i, table)[0], None), total, ids)[0]
    with pytest.raises(IndexError):
        torch_xla.sync(wait=True)
    assert total.tolist() == [0, 0]


def test_what_cannot_be_a_loop_says_why_and_loses_nothing():
    xs, c, kept = torch.ones(3, 2).to("xla"), torch.zeros(2).to("xla") + 1, []
    generator = torch.Generator("xla")
    for fn, kind, message in [
        (None, ValueError, "callable"),
        (lambda c, x: c, ValueError, "pair"),
        (lambda c, x: ((c, c), x), ValueError, "changes its structure"),
        (lambda c, x: (c.sum(), x), ValueError, r"float32\[2\] and comes out as torch.float32\[\]"),
        (lambda d, x: (c.add_(x) * x.sum().item(), x), RuntimeError, "reads a tensor's value"),
        (lambda c, x: (x.normal_(generator=generator), x), RuntimeError, "one of its own"),
    ]:
        with pytest.raises(kind, match=message):
            scan(fn, c, xs)
    with pytest.raises(ValueError, match="same leading dimension"):
        scan(lambda c, x: (c, x), c, (xs, c))
    with pytest.raises(ValueError, match="empty"):
        scan(lambda c, x: (c, x), c, ())
    scan(lambda c, x: (c, kept.append(c + x)), c, xs)
    with pytest.raises(RuntimeError, match="only as a result"):
        kept[0].cpu()
    assert c.tolist() == [1, 1]


class Block(nn.Module):
    def __init__(self, index=0, width=4, p=0.0, act=nn.Tanh):
        super().__init__()
        self.index, self.linear, self.norm = index, nn.Linear(width, width), nn.BatchNorm1d(width)
        self.act, self.dropout, self.unused = act(), nn.Dropout(p), nn.Parameter(torch.ones(1))

    def forward(self, x, scale):
        return x + self.dropout(self.act(self.norm(self.linear(x)))) * scale, scale


@pytest.mark.parametrize("recomputes", [False, pytest.param(True, marks=long)])
def test_layers_get_their_own_gradients_and_statistics(recomputes):
    theirs, x = nn.ModuleList(map(Block, range(3))), torch.randn(5, 4)
    theirs[1].linear.requires_grad_(False)
    ours = copy.deepcopy(theirs).to("xla")
    for layer in ours if recomputes else ():
        checkpoint_module(layer)
    with no_fallback(), no_host_read():
        out, _ = scan_layers(iter(ours), (x.to("xla"), 0.5))
        out.square().mean().backward()
    expected, _ = functools.reduce(lambda it, layer: layer(*it), theirs, (x, 0.5))
    expected.square().mean().backward()
    torch.testing.assert_close(out.cpu(), expected)
    assert_same_state(ours, theirs)
    assert type(ours[0]) is Block
    assert isinstance(ours[0].unused, nn.Parameter)


def with_function():
    block = Block()
    block.act.forward = torch.relu
    return block


def hooked():
    block = Block()
    block.act.register_forward_hook(print)
    return block


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Linear(4, 4), "Layer 2 has mismatched keys.*Missing.*Extra"),
        (lambda: Block(width=5), "Shape mismatch for 'linear.weight' in layer 2"),
        (lambda: Block().double(), "Dtype mismatch for 'unused' in layer 2"),
        (lambda: Block(act=nn.ReLU), "Layer 2 .*'act' is a ReLU, but there it is a Tanh"),
        (lambda: Block(p=0.5), "Layer 2 .*'dropout' has p=0.5, but there it is 0.0"),
        (lambda: Block().eval(), "Layer 2 .*'norm' has training=False"),
        (with_function, "Layer 2 .*'act' has forward=<built-in method relu"),
        (hooked, "Layer 2 .*'act' has 1 forward hooks"),
    ],
)
def test_layers_that_cannot_be_stacked(other, message):
    layers = nn.ModuleList([Block(), Block(), other()]).to("xla")
    with pytest.raises(ValueError, match=message):
        scan_layers(layers, (torch.ones(2, 4).to("xla"), 1))
    assert type(layers[0].dropout) is nn.Dropout
    assert layers[0].linear.weight.is_leaf


@long
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_may_narrow_the_carry(mode):
    layers, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))).to("xla"), torch.randn(2, 4)
    with mode(), torch.autocast("xla", torch.bfloat16):
        ours, theirs = scan_layers(layers, x.to("xla")), layers(x.to("xla"))
    torch.testing.assert_close(ours.cpu(), theirs.cpu())


@long
@pytest.mark.parametrize("wrap", [lambda step: step, podling.capture, torch.compile])
def test_training_stops_compiling(wrap):
    def train(apply, wrap):
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Dropout()) for _ in range(3)))
        optimizer = torch.optim.SGD(layers.to("xla").parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            apply(layers, x).square().mean().backward()
            optimizer.step()

        counts = []
        for _ in range(7):
            step(torch.randn(5, 6).to("xla"))
            counts.append(compiles())
        torch_xla.sync(wait=True)
        return layers, [*counts[4:], compiles()]

    ours, counts = train(scan_layers, wrap)
    assert counts[0] == counts[-1]
    assert_same_state(ours, train(lambda layers, x: layers(x), lambda step: step)[0])


@long
def test_a_large_loss_runs_in_chunks_within_the_loop():
    head, x, y = nn.Linear(8, 50000).to("xla"), torch.randn(2, 2048, 8), torch.zeros(2, 2048).long()
    batches = x.to("xla"), y.to("xla")
    with compiled_modules() as modules:
        loss = gradient_accumulation(lambda x, y: F.cross_entropy(head(x), y), batches, head).item()
    assert modules[-1].count("stablehlo.while") == 2
    with torch.no_grad():
        expected = sum(map(F.cross_entropy, map(head.cpu(), x), y)) / 2
    assert loss == pytest.approx(expected.item(), rel=1e-5)


@long
def test_gradient_accumulation_is_the_mean_of_the_microbatches():
    theirs, x, y = Block(), torch.randn(4, 5, 4), torch.randint(4, (4, 5))
    ours = copy.deepcopy(theirs).to("xla")

    def train_step(model, x, y, seen):
        return F.cross_entropy(model(x, 2)[0], y), seen + len(x)

    for _ in range(2):  # the second adds to the gradients of the first
        expected = sum(train_step(theirs, *it, 0)[0] for it in zip(x, y, strict=True)) / 4
        expected.backward()
        with no_fallback(), no_host_read():
            loss, seen = gradient_accumulation(
                functools.partial(train_step, ours),
                (x.to("xla"), y.to("xla")),
                ours,
                torch.tensor(1).to("xla"),
            )
        assert (loss.item(), seen.item()) == (pytest.approx(expected.item()), 21)
        assert_same_state(ours, theirs)
    with pytest.raises(ValueError, match=r"Element 1 .* inconsistent first dimension"):
        gradient_accumulation(print, (x, y[1:]), ours)
