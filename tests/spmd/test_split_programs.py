"""Seeded random programs of several ops, with operands split every way, against the CPU.

XLA's partitioner shares work between the ops of a program, so each op alone shows little."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import rnn

import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from support.jobs import Job, run_script
from support.parity import no_fallback
from support.splits import split_at_random

four = Job(__file__, "spmd", 4)
sixteen = Job(__file__, "spmd", 16)


def along(dim, function):
    """For a function of [batch, channels, length]."""
    return lambda x: function(x.movedim(dim, -1)).movedim(-1, dim)


def convolve(x, padding=1, **options):
    weight = torch.linspace(-1, 1, 3 * x.shape[1], dtype=x.dtype).view(-1, 1, 3)
    return F.conv1d(x, weight.to(x.device), padding=padding, groups=x.shape[1], **options)


def look_up(x):
    return x[..., (torch.arange(x.shape[-1]) * 3 % x.shape[-1]).to(x.device)]


def write_part(x):
    y = x.clone()
    y[..., 1:3] = x[..., -2:] * 2
    return y


def scatter(x):
    return x.index_add(-1, (torch.arange(x.shape[-1]) // 2).to(x.device), x + 1)


# Each keeps the shape of [batch, channels, length].
OPS = {
    "cumsum": lambda x: x.cumsum(-1),
    "cumprod": lambda x: x.tanh().cumprod(-1),
    "cummax": lambda x: x.cummax(-1).values,
    "logcumsumexp": lambda x: x.logcumsumexp(-1),
    "max_pool": lambda x: F.max_pool1d(x - 9, 3, 1, 1) + 9,
    "avg_pool": lambda x: F.avg_pool1d(x, 3, 1, 1),
    "strided_pool": lambda x: F.interpolate(F.max_pool1d(x, 3, 2, 1), x.shape[-1], mode="linear"),
    "convolution": convolve,
    "strided_convolution": lambda x: F.interpolate(
        convolve(x, stride=3, dilation=2, padding=2), x.shape[-1]
    ),
    "pad_with_zero": lambda x: F.pad(x, (1, 1))[..., :-2],
    "pad_with_five": lambda x: F.pad(x, (1, 1), value=5)[..., 2:],
    "reflect": lambda x: F.pad(x, (2, 0), mode="reflect")[..., :-2],
    "roll": lambda x: x.roll(1, -1),
    "flip": lambda x: x.flip(-1),
    "rotate_half": lambda x: torch.cat([-x[..., 2:], x[..., :2]], -1),
    "difference": lambda x: x.diff(prepend=x[..., :1]),
    "sort": lambda x: (x + torch.arange(x.shape[-1]).to(x.device) * 1e-3).sort(-1).values,
    "softmax": lambda x: x.softmax(-1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1),
    "less_largest": lambda x: x - x.amax(-1, keepdim=True),
    "product": lambda x: x @ (x.mT @ x).tanh(),
    "fourier": lambda x: torch.fft.irfft(torch.fft.rfft(x) * 0.5j, x.shape[-1]),
    "fourier_2d": lambda x: torch.fft.fft2(x).real / 8,
    "real_fourier_2d": lambda x: torch.fft.irfft2(torch.fft.rfft2(x.mT) * 2, x.mT.shape[-2:]).mT,
    "reshape": lambda x: x.flatten(1).roll(3, 1).reshape(x.shape),
    "triangle": lambda x: x.tril(),
    "look_up": look_up,
    "write_part": write_part,
    "scatter": scatter,
}


def assert_like_cpu(function, x, split, label):
    def run(x):
        y = function(x.requires_grad_())
        return y, *torch.autograd.grad((y * y.detach().cos()).sum(), x)

    expected = run(x.clone())
    on_device = x.to("xla")
    spec = split(on_device)
    with no_fallback():
        actual = [it.cpu() for it in run(on_device)]
    torch.testing.assert_close(actual, expected, msg=lambda it: f"{label}, split as {spec}: {it}")


def check_program(seed):
    """Three ops read one operand, and two more read their sum."""
    draw = random.Random(seed)
    shape = [draw.choice([3, 4, 6, 7, 8, 16]) for _ in range(3)]
    shared_dim = draw.randrange(3)
    steps = [
        (draw.choice(list(OPS)), draw.choice([shared_dim, draw.randrange(3)])) for _ in range(5)
    ]
    ops = [along(dim, OPS[name]) for name, dim in steps]

    def program(x):
        y = x + sum(op(x) for op in ops[:3]) / 7
        return ops[3](y) + ops[4](y)

    x = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    assert_like_cpu(program, x, lambda it: split_at_random(it, draw), f"{seed}: {steps} of {shape}")


def check_on_split_length(*names):
    xr.use_spmd()
    mesh = xs.Mesh(range(4), (4,), ("x",))
    x = torch.randn(2, 3, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def program(x):
        return sum(OPS[name](x) for name in names)

    assert_like_cpu(program, x, lambda it: xs.mark_sharding(it, mesh, (None, None, "x")), names)


@pytest.mark.long
@four
def test_rnns_and_moving_rolls_on_a_split_batch():
    xr.use_spmd()
    mesh = xs.Mesh(range(4), (4,), ("x",))
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(4, 4, bidirectional=True, batch_first=True).double()
    x = torch.randn(8, 5, 4, dtype=torch.float64)

    def program(x, shift):
        lstm.to(x.device)
        if x.is_xla:
            xs.mark_sharding(lstm.weight_hh_l0, mesh, ("x", None))
        packed = rnn.pack_padded_sequence(x, [5, 5, 4, 4, 3, shift, 1, 1], batch_first=True)
        padded = rnn.pad_packed_sequence(lstm(packed)[0], batch_first=True)[0]
        return padded + lstm(x)[0].roll(shift, 0)

    for shift in (1, 2):
        assert_like_cpu(
            functools.partial(program, shift=shift),
            x,
            lambda it: xs.mark_sharding(it, mesh, ("x", None, None)),
            shift,
        )


@four
def test_scans_with_other_identities_share_an_operand():
    check_on_split_length("cumsum", "cummax", "logcumsumexp")


@four
def test_windows_with_other_padding_share_an_operand():
    check_on_split_length("convolution", "avg_pool", "pad_with_zero", "pad_with_five")
    mesh = xs.Mesh(range(4), (4,), ("x",))
    assert_like_cpu(
        lambda x: F.max_pool1d(x, 3, 1, 1) + convolve(x),
        -torch.rand(2, 3, 8, dtype=torch.float64),
        lambda it: xs.mark_sharding(it, mesh, (None, None, "x")),
        "a max pool",
    )


@four
def test_a_convolution_with_strides_and_gaps():
    check_on_split_length("strided_convolution")


@four
def test_the_gradient_of_a_grouped_weight_is_summed_once():
    xr.use_spmd()
    mesh = xs.Mesh(range(4), (2, 2), ("x", "y"))

    def depthwise(weight):
        x = torch.arange(128.0, dtype=torch.float64).view(4, 4, 8).sin().to(weight.device)
        if x.is_xla:
            xs.mark_sharding(x, mesh, ("y", None, "x"))
        return F.conv1d(x, weight, groups=4)

    weight = torch.arange(12.0, dtype=torch.float64).view(4, 1, 3)
    assert_like_cpu(depthwise, weight, lambda it: None, "a depthwise convolution")


@four
def test_a_scatter_of_more_indices_than_the_devices_divide():
    xr.use_spmd()
    mesh = xs.Mesh(range(4), (2, 2), ("x", "y"))
    x, lengths = torch.tensor([1.0, 10, 100, 1000]).to("xla"), torch.tensor([2, 0, 2, 0]).to("xla")
    xs.mark_sharding(x, mesh, (("x", "y"),))
    xs.mark_sharding(lengths, mesh, ("x",))
    assert torch.segment_reduce(x, "sum", lengths=lengths).tolist() == [11, 0, 1100, 0]


@four
def test_a_scatter_into_a_batch_that_the_devices_do_not_divide():
    xr.use_spmd()
    mesh = xs.Mesh(range(4), (2, 2), ("x", "y"))
    index = torch.randint(5, (10, 2), generator=torch.Generator().manual_seed(0))

    def gradients(device):
        specs = [("y", None), ("x", None), ("x", "y"), (("x", "y"), None)]
        given = torch.ones(10, 5), torch.ones(10, 2), index, torch.arange(50.0).view(10, 5)
        x, source, at, grad = moved = [it.to(device) for it in given]
        for tensor, spec in zip(moved, specs, strict=True) if device == "xla" else ():
            xs.mark_sharding(tensor, mesh, spec)
        leaves = x.requires_grad_(), source.requires_grad_()
        y = x.scatter_reduce(1, at, source, "mean")
        return [it.cpu() for it in torch.autograd.grad(y, leaves, grad)]

    torch.testing.assert_close(gradients("xla"), gradients("cpu"))


@four
def test_the_gradient_of_a_slice_with_a_start_and_a_step():
    xr.use_spmd()
    x = xs.mark_sharding(torch.zeros(100, device="xla").requires_grad_(), xs.get_1d_mesh(), (0,))
    x[2::11].backward(torch.arange(9.0).to("xla"))
    assert x.global_tensor.grad.cpu()[2::11].tolist() == list(range(9))


@four
def test_a_short_fourier_transform():
    check_on_split_length("fourier", "fourier_2d", "real_fourier_2d")


@four
def test_a_few_random_programs():
    xr.use_spmd()
    for seed in range(6):
        check_program(seed)


@pytest.mark.long
@sixteen
def test_a_product_under_data_fsdp_and_tensor_parallelism():
    xr.use_spmd()
    mesh = xs.Mesh(range(16), (4, 2, 2), ("data", "fsdp", "tensor"))
    rows = ("data", "fsdp"), "tensor"
    x, weight = torch.arange(128.0).view(8, 16), torch.arange(256.0).view(16, 16)
    left = xs.mark_sharding(x.to("xla"), mesh, rows)
    right = xs.mark_sharding(weight.to("xla"), mesh, ("tensor", "fsdp"))
    assert torch.equal(xs.mark_sharding(left @ right, mesh, rows).cpu(), x @ weight)


@pytest.mark.long
@sixteen
def test_products_that_are_split_every_way():
    xr.use_spmd()
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    for formula in ("mk,kn->mn", "bmk,nk->bmn", "bmk,bkn->bmn", "bkm,bkn->mn") * 3:
        results = []
        for _ in range(40):
            sizes = {name: draw.choice([6, 16, 32]) for name in "bmkn"}
            shapes = [[sizes[it] for it in term] for term in formula.split("->")[0].split(",")]
            given = [torch.randint(9, it, generator=generator).float() for it in shapes]
            moved = [it.to("xla") for it in given]
            specs = [split_at_random(it, draw) for it in moved]
            specs += [split_at_random(product := torch.einsum(formula, *moved), draw)]
            results.append((product, torch.einsum(formula, *given), specs))
        for product, expected, specs in results:
            assert torch.equal(product.cpu(), expected), (formula, specs)


@pytest.mark.long
@pytest.mark.parametrize(("first", "devices"), [(100, 4), (200, 4), (300, 4), (400, 8)])
def test_many_random_programs(first, devices):
    run = run_script(__file__, first, first + 100, CPU_NUM_DEVICES=devices, timeout=1800)
    assert run.returncode == 0, run.stderr[-3000:]


if __name__ == "__main__":
    import sys

    xr.use_spmd()
    for seed in range(*map(int, sys.argv[1:])):
        check_program(seed)
