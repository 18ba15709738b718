"""Weights, their gradients and batches stay split through whatever a script does with them."""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint

import podling
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from spmd.test_spmd import collectives_in, compile_with_jaxlib, spec_of, square
from support.jobs import Job
from support.parity import compiled_modules, no_fallback
from torch_xla.debug import metrics
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

pytestmark = pytest.mark.long

four = Job(__file__, "spmd", 4)

SPEC = ("x", "y")


def wave(*shape):
    return torch.arange(float(torch.Size(shape).numel())).sin().view(shape)


def layer_on(device, is_frozen=False):
    xr.use_spmd()
    torch.manual_seed(0)
    layer = nn.Linear(8, 6).to(device).requires_grad_(not is_frozen)
    if device == "xla":
        xs.mark_sharding(layer.weight, square(), SPEC)
    return layer.requires_grad_()


def loss_of(layer):
    return layer(wave(2, 8).to(layer.weight)).square().sum()


def assert_trains_split(change, label, **options):
    weights = []
    for device in ("cpu", "xla"):
        layer = layer_on(device, **options)
        with torch.no_grad():
            changed = change(layer, wave(6, 8).to(device))
        layer = changed if isinstance(changed, nn.Module) else layer
        optimizer = torch.optim.Adam(layer.parameters())
        loss_of(layer).backward()
        optimizer.step()
        weights.append(layer.weight.detach().cpu())
    held = layer.weight, layer.weight.grad, optimizer.state[layer.weight]["exp_avg"]
    assert [spec_of(it) for it in held] == [SPEC] * 3, label
    torch.testing.assert_close(weights[1], weights[0], msg=lambda it: f"{label}: {it}")


def set_data(layer, *values):
    for value in values:
        layer.weight.data = value


def assign(layer, new):
    layer.load_state_dict({"weight": new, "bias": new[:, 0].clone()}, assign=True)


CHANGES = {
    "data": set_data,
    "computed data": lambda layer, new: set_data(layer, new * 2),
    "transposed data": lambda layer, new: set_data(layer, new.view(8, 6).T),
    "data that was put away": lambda layer, new: set_data(layer, new.new_empty(0), new),
    "set_": lambda layer, new: layer.weight.set_(new),
    "set_ to a storage": lambda layer, new: layer.weight.set_(new.untyped_storage(), 0, (6, 8)),
    "swap": lambda layer, new: torch.utils.swap_tensors(layer.weight, nn.Parameter(new)),
    "assign": assign,
    "assign from the CPU": lambda layer, new: assign(layer, new.cpu()) or layer.to(new.device),
    "a new parameter": lambda layer, new: setattr(layer, "weight", nn.Parameter(new)),
    "vector": lambda layer, _: vector_to_parameters(
        parameters_to_vector(layer.parameters()) * 2, layer.parameters()
    ),
    "dtype": lambda layer, _: layer.double(),
    "by way of the CPU": lambda layer, new: layer.cpu().to(new.device),
    "deep copy": lambda layer, _: copy.deepcopy(layer),
}


@four
def test_a_weight_that_gets_other_memory():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "a sharded tensor")
        for label, change in CHANGES.items():
            assert_trains_split(change, label)
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            for label in ("assign", "assign from the CPU", "dtype", "by way of the CPU"):
                assert_trains_split(CHANGES[label], f"{label}, by swapping")
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)


@four
def test_new_data_keeps_its_own_mark_and_its_aliases():
    layer, new = layer_on("xla"), wave(6, 8).to("xla")
    metrics.clear_all()
    set_data(layer, new)
    assert metrics.metric_data("TransferToDeviceTime") is None
    new.zero_()
    assert not layer.weight.any()
    set_data(layer, xs.mark_sharding(wave(6, 8).to("xla"), square(), (None, "x")).global_tensor)
    assert spec_of(layer.weight) == (None, "x")
    set_data(layer, wave(3, 12).to("xla"))
    assert spec_of(layer.weight) == (None, "x")

    flat = torch.zeros(50, device="xla")
    with pytest.warns(UserWarning, match=r"assign view\.clone"):
        set_data(layer, flat[2:].view(6, 8))
    flat.add_(1)
    assert layer.weight.all()
    set_data(layer, layer.weight.detach().clone())
    assert spec_of(layer.weight) == (None, "x")


@four
def test_an_assigned_buffer():
    norm = nn.BatchNorm1d(8).to("xla")
    xs.mark_sharding(norm.running_mean, square(), ("x",))
    norm.load_state_dict(nn.BatchNorm1d(8).to("xla").state_dict(), assign=True)
    assert (spec_of(norm.running_mean), spec_of(norm.running_var)) == (("x",), (None,))


@four
def test_gradients_however_they_are_asked_for():
    assert_trains_split(lambda *_: None, "frozen", is_frozen=True)
    layer = layer_on("xla", is_frozen=True)
    checkpoint(layer, wave(2, 8).to("xla").requires_grad_(), use_reentrant=True).sum().backward()
    assert spec_of(layer.weight.grad) == SPEC

    def gradients(device):
        layer, other = layer_on(device), wave(6, 8).to(device).requires_grad_()
        weight, x = layer.weight, wave(2, 8).to(device)
        (first,) = torch.autograd.grad(loss_of(layer), weight, create_graph=True)
        (second,) = torch.autograd.grad(first.square().sum(), weight)
        expanded, shared = torch.autograd.grad((weight + other).sum(), [weight, other])
        functional = torch.func.grad(lambda it: F.linear(x, it).square().sum())(weight)
        each = torch.func.vmap(torch.func.grad(lambda it, row: (it @ row).sum()), (None, 0))
        seeds = wave(3, 2, 6).to(device)
        batched = torch.autograd.grad(layer(x), weight, seeds, is_grads_batched=True)
        unused = torch.autograd.grad(other.sum(), weight, allow_unused=True)
        return first, second, expanded, functional, shared, each(weight, x), batched, unused

    actual = gradients("xla")
    assert [spec_of(it) for it in actual[:5]] == [SPEC] * 4 + [(None, None)]
    torch.testing.assert_close(actual, gradients("cpu"), check_device=False)


@four
def test_the_small_names_around_marks():
    layer, x = layer_on("xla"), wave(2, 8).to("xla")
    assert xs.wrap_if_sharded(x) is x
    wrapped = xs.wrap_if_sharded(layer.weight)
    assert xs.xla_sharding.wrap_as_sharded_tensor(wrapped) is wrapped
    assert xs.xla_sharding.unwrap_sharded_tensor(wrapped) is layer.weight
    mesh = xs.Mesh.from_str(str(square((3, 1, 0, 2))))
    again = xs.annotate_custom_sharding(wrapped, mesh, (None, SPEC))
    assert (again.sharding_spec, xs.Mesh.from_str("exit()")) == ("{devices=[1,4]3,1,0,2}", None)
    assert torch.equal(xs.xla_patched_nn_linear_forward(layer, x), layer(x))


def spectrogram(x, **options):
    window = torch.hann_window(16, dtype=x.dtype).to(x.device)
    return torch.stft(x, 16, window=window, return_complex=True, **options)


WINDOWS = {
    "stft": lambda x: spectrogram(x).abs(),
    "stft with no padding": lambda x: spectrogram(x, center=False).abs(),
    "stft of channels": lambda x: spectrogram(x.view(8, 2, 32).flatten(0, 1)).abs(),
    "istft": lambda x: torch.istft(spectrogram(x), 16, window=torch.hann_window(16).to(x)),
    "unfold": lambda x: x.unfold(1, 8, 3),
    "unfold of a part": lambda x: x[:, 5:-2:2].unfold(1, 4, 1),
    "unfold twice": lambda x: x.view(8, 8, 8).unfold(1, 3, 2).unfold(2, 3, 1),
    "F.unfold": lambda x: F.unfold(x.view(8, 1, 8, 8), 3),
    "F.fold": lambda x: F.fold(x.view(8, 4, 16), 5, 2),
    "as_strided": lambda x: x.as_strided((8, 3, 6, 2), (64, 2, 8, 3), 1),
    "diagonal": lambda x: x.view(8, 8, 8).diagonal(1, 1, 2),
}


@four
def test_windows_keep_a_split_batch():
    xr.use_spmd()
    for label, function in WINDOWS.items():
        results = []
        for device in ("cpu", "xla"):
            x = wave(8, 64).double().to(device).requires_grad_()
            if x.is_xla:
                xs.mark_sharding(x, square(), (SPEC, None))
            with no_fallback(), compiled_modules() as modules:
                y = function(x).square()
                y.backward(y.detach())
                torch_xla.sync()
            results.append((y, x.grad))
        assert spec_of(y)[0] == SPEC, label
        for module in modules:
            assert collectives_in(compile_with_jaxlib(module, 4)) == set(), label
        torch.testing.assert_close(results[1], results[0], check_device=False)


@four
def test_moving_windows_keep_a_split_batch():
    x = xs.mark_sharding(wave(8, 61).to("xla"), square(), (SPEC, None))
    with compiled_modules() as modules:
        for start in range(5):
            y = x[:, start : start + 20].unfold(1, 8, 3) * 2
            assert spec_of(y)[0] == SPEC
            assert torch.equal(y.cpu(), wave(8, 61)[:, start : start + 20].unfold(1, 8, 3) * 2)
    assert len(modules) == 2


@four
def test_random_strided_views():
    draw, results = random.Random(0), []
    while len(results) < 80:
        shape = [draw.choice([2, 4, 5, 6]) for _ in range(3)]
        x, kept = wave(*shape).double(), draw.randrange(3)
        sizes = [*shape[:kept], *(draw.randint(1, 4) for _ in range(draw.randint(1, 3)))]
        steps = [0, 1, 1, 2, 3, shape[2], shape[2] + 1]
        strides = [*x.stride()[:kept], *(draw.choice(steps) for _ in sizes[kept:])]
        view = sizes, strides, draw.randrange(4)
        if view[2] + sum((n - 1) * it for n, it in zip(sizes, strides, strict=True)) >= x.numel():
            continue
        both = []
        for it in (x, xs.mark_sharding(x.to("xla"), square(), ("x", None, "y")).global_tensor):
            y = it.requires_grad_().as_strided(*view)
            both.append((y + 1, *torch.autograd.grad(y.square().sum(), it)))
        results.append((both, (shape, view)))
    for (expected, actual), label in results:
        torch.testing.assert_close(actual, expected, check_device=False, msg=str(label))


def compiled(function, backend="openxla"):
    return torch.compile(function, backend=backend, fullgraph=True)


@four
def test_marks_in_a_compiled_graph():
    def forward(layer, x, mesh):
        if mesh:
            xs.mark_sharding(x, mesh, ("y", None))
            xs.mark_sharding(layer.bias, mesh, ("x",))
        hidden = layer(x).tanh()  # which saves its result
        if mesh:
            hidden = xs.mark_sharding(hidden, mesh, (None, "y")).global_tensor
        doubled = hidden * 2
        if mesh:
            doubled = xs.mark_sharding_with_gradients(doubled, mesh, (("y", "x"), None))
        return hidden, doubled.cos()

    def run(function, layer, mesh):
        leaf = wave(4, 8).to(layer.weight.device).requires_grad_()
        x = leaf.tanh()
        outputs = [*function(layer, x, mesh), *function(layer, x, mesh)]
        layer.zero_grad()
        sum(it.sum() for it in outputs).backward()
        return x, *outputs[:2], layer.bias.grad, layer.weight.grad, leaf.grad

    expected = run(forward, layer_on("cpu"), None)
    for backend in ("openxla", "inductor"):
        function, layer = compiled(forward, backend), layer_on("xla")
        metrics.clear_all()
        with compiled_modules() as modules:
            for _ in range(4):
                actual = run(function, layer, square())
                specs = [spec_of(it) for it in actual[:5]]
                assert specs == [("y", None), (None, "y"), (("y", "x"), None), ("x",), SPEC], specs
                torch.testing.assert_close(actual, expected, check_device=False)
        assert metrics.counter_value("Replay") or backend == "inductor"
        # Each of the two calls marks an input, a result and a gradient.
        assert modules[-1].count('[{"a1", "a0"}, {}]>}') >= 6, modules[-1]


@four
def test_a_compiled_graph_follows_its_mesh_and_checks_its_spec():
    @compiled
    def doubled(x, mesh, spec):
        return xs.mark_sharding(xs.clear_sharding(x) * 2, mesh, spec)

    x = xs.mark_sharding(wave(4, 8).to("xla"), square(), SPEC)
    for mesh, spec, shape in [
        (square(), ("x", None), (2, 8)),
        (xs.get_1d_mesh("x"), ("x", None), (1, 8)),
        (xs.get_1d_mesh(), [None, 0], (4, 2)),
    ]:
        assert podling.sharding_report(doubled(x, mesh, spec)).tensors[0].shard_shape == shape
    assert spec_of(x) == (None, None)
    with pytest.raises(ValueError, match="mark_sharding: the mesh has no axis 'z'"):
        doubled(x, square(), ("z", None))


@four
def test_fsdp_in_a_compiled_graph():
    layer = layer_on("cpu")
    model = SpmdFullyShardedDataParallel(copy.deepcopy(layer), mesh=xs.get_1d_mesh("fsdp"))
    output = compiled(model)(wave(4, 8).to("xla"))
    output.square().sum().backward()
    layer(wave(4, 8)).square().sum().backward()
    assert (spec_of(output), spec_of(model.weight.grad)) == (("fsdp", None), (None, "fsdp"))
    torch.testing.assert_close(model.weight.grad.cpu(), layer.weight.grad)
