"""RNNs are loops, and packed sequences keep their lengths out of the program."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import torch_xla
from support.parity import assert_parity, compiled_modules, compiles, no_fallback, no_host_read

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
long = pytest.mark.long

LAYERS = {
    "tanh": lambda **options: nn.RNN(3, 4, **options),
    "relu": lambda **options: nn.RNN(3, 4, nonlinearity="relu", **options),
    "gru": lambda **options: nn.GRU(3, 4, **options),
    "lstm": lambda **options: nn.LSTM(3, 4, **options),
    "projected": lambda **options: nn.LSTM(3, 4, proj_size=2, **options),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plainly(call, x, state):
    return call(x, state)


def packing(lengths):
    def run(call, x, state):
        output, state = call(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return output.data, pad_packed_sequence(output, True, -1.0)[0], state

    return run


def check(layer, run=plainly, x=None, **tolerances):
    """With the gradients of the input, the first state and the weights."""
    x = torch.randn(6, 3, 3) if x is None else x
    state = tree_map(lambda it: torch.randn_like(it).requires_grad_(), layer(x)[1])

    def function(weights, x, state):
        return run(lambda *it: torch.func.functional_call(layer, weights, it), x, state)

    assert_parity(function, dict(layer.named_parameters()), x.requires_grad_(), state, **tolerances)


@pytest.mark.parametrize(
    "name", [it if it == "gru" else pytest.param(it, marks=long) for it in LAYERS]
)
def test_packed_in_both_directions(name):
    x = torch.randn(6, 3, 3)
    x[2:, 0] = torch.nan
    check(LAYERS[name](bidirectional=True), packing([2, 5, 1]), x)


@long
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, (2, 5, 3)),
        ({"bias": False}, (1, 3)),
        ({"num_layers": 2, "dropout": 1.0}, (4, 1, 3)),
    ],
)
def test_options(name, options, shape):
    check(LAYERS[name](**options).double(), x=torch.randn(shape, dtype=torch.float64))


@long
@pytest.mark.parametrize(
    ("name", "inner"), [("tanh", packing([1, 2, 1])), ("gru", plainly), ("projected", plainly)]
)
def test_second_derivative(name, inner):
    def run(call, x, state):
        state = tree_map(lambda it: it + x.mean(), state)
        total = sum(it.sin().sum() for it in tree_leaves(inner(call, x, state)))
        return torch.autograd.grad(total, x, create_graph=True)

    x = torch.randn(2, 3, 3, dtype=torch.float64)
    check(LAYERS[name](bidirectional=name == "tanh").double(), run, x)


@long
def test_under_a_checkpoint_and_written_in_place():
    layer = LAYERS["gru"]()
    check(layer, lambda call, *it: checkpoint(packing([2, 5, 1]), call, *it, use_reentrant=False))
    check(layer, lambda call, *it: call(*it)[0].relu_())


@long
def test_transforms_take_pytorchs_route():
    layer, x = LAYERS["gru"](), torch.randn(3, 2, 3)

    def gradient(weights, x):
        return torch.func.grad(lambda w: torch.func.functional_call(layer, w, x)[0].sum())(weights)

    assert_parity(gradient, layer.state_dict(), x)


@long
@pytest.mark.parametrize("name", ["tanh", "gru", "projected"])
@pytest.mark.filterwarnings("ignore:TF32 acceleration")
def test_autocast_is_as_near_to_float32_as_the_cpus(name):
    def run(device, narrows):
        own = copy.deepcopy(layer).to(device)
        with torch.autocast(device, enabled=narrows), torch.backends.mkldnn.flags(enabled=False):
            output = own(x.to(device))[0]
        assert output.dtype == (torch.bfloat16 if narrows and name != "gru" else torch.float32)
        output.float().square().mean().backward()
        return [it.float().cpu() for it in (output, *(p.grad for p in own.parameters()))]

    layer, x = LAYERS[name](num_layers=2), torch.randn(20, 2, 3)
    with no_fallback():
        actual = run("xla", True)
    for ours, theirs, exact in zip(actual, run("cpu", True), run("cpu", False), strict=True):
        assert (ours - exact).norm() < 2 * (theirs - exact).norm() + 2**-8 * exact.norm()


@long
def test_the_program_does_not_grow_with_the_length():
    layer = LAYERS["lstm"]().to("xla")
    with compiled_modules() as modules:
        for length in (5, 500):
            layer.zero_grad()
            layer(torch.randn(length, 2, 3).to("xla"))[0].sum().backward()
            torch_xla.sync(wait=True)
    short, lengthy = (len(it.splitlines()) for it in modules)
    assert short == lengthy


@pytest.mark.parametrize(
    ("is_sorted", "read"),
    [
        (True, lambda it: pad_packed_sequence(it, True, total_length=8)[0]),
        pytest.param(
            False, lambda it: pad_packed_sequence(it, True, total_length=8)[0], marks=long
        ),
        pytest.param(True, lambda it: it.data.tanh(), marks=long),
    ],
)
def test_training_on_lengths_that_vary_stops_compiling(is_sorted, read):
    def train(layer, device):
        optimizer = torch.optim.SGD(layer.to(device).parameters(), 0.1)
        for lengths in [7, 4, 2], [6, 6, 1], [8, 8, 8], [7, 1, 1], [5, 3, 3]:
            x = torch.linspace(-1, 1, 72).view(3, 8, 3).to(device).requires_grad_()
            packed = pack_padded_sequence(x, lengths[:: 1 if is_sorted else -1], True, is_sorted)
            output = read(layer(packed)[0])
            optimizer.zero_grad()
            output.square().sum().backward()
            optimizer.step()
            yield x.grad.cpu(), compiles()

    layer = LAYERS["lstm"]()
    expected = [grad for grad, _ in train(copy.deepcopy(layer), "cpu")]
    with no_fallback():
        actual, counts = zip(*train(layer, "xla"), strict=True)
    torch.testing.assert_close(list(actual), expected)
    assert counts[-1] == counts[1]


@long
def test_data_that_the_host_has_packed_stops_compiling():
    layer = LAYERS["gru"]()
    on_device = copy.deepcopy(layer).to("xla")
    counts = []
    for lengths in [7, 4], [3, 2], [11, 1], [4, 4], [9, 8]:
        packed = pack_sequence([torch.randn(length, 3) for length in lengths])
        with torch.inference_mode(), no_host_read():
            output = on_device(packed.to("xla"))[0]
        torch.testing.assert_close(output.data.cpu(), layer(packed)[0].data)
        counts.append(compiles())
    assert counts[-1] == counts[1]


def test_packing_keeps_any_dtype_and_shape():
    def there_and_back(x):
        packed = pack_padded_sequence(x, [3, 1])
        return packed.data, pad_packed_sequence(packed, padding_value=7, total_length=6)[0]

    assert_parity(there_and_back, torch.arange(8).view(4, 2))


def test_bad_calls_raise_as_on_the_cpu():
    x = torch.randn(4, 2, 3).to("xla")
    for lengths, message in ([1, 2], "sorted"), ([2, 0], "greater than 0"), ([2], "batch_size"):
        with pytest.raises(RuntimeError, match=message):
            pack_padded_sequence(x, lengths)
    with pytest.raises(RuntimeError, match="CPU int64"):
        pack_padded_sequence(x, torch.tensor([2, 1]).to("xla"))
    with pytest.raises(RuntimeError, match="same device"):
        LAYERS["gru"]()(x)
