"""Large products and convolutions on the CPU device, which call PyTorch's own kernels."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from support.parity import assert_parity, compiled_modules, run_python

pytestmark = pytest.mark.skipif(torch_xla.runtime.device_type() != "CPU", reason="CPU only")
CALL = "podling_host"


def whole_numbers(*shape, dtype=torch.float32):
    """Their sums are exact, in whatever order they are added."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-3, 4, shape, generator=generator).to(dtype)


def count_calls(function, *inputs):
    def with_gradients(*operands):
        operands = [x.requires_grad_() for x in operands]
        y = function(*operands)
        gradients = torch.autograd.grad(y, operands, whole_numbers(*y.shape).to(y))
        for x in operands:
            x.requires_grad_(False)
        return y.detach(), gradients

    with compiled_modules() as modules:
        assert_parity(with_gradients, *inputs, rtol=0, atol=0)
    return "".join(modules).count(CALL)


@pytest.mark.parametrize(("m", "k", "n"), [(131, 67, 70), (1, 801, 703), (1030, 515, 1)])
@pytest.mark.parametrize("flipped", ["", "a", "b", "ab"])
def test_products(m, k, n, flipped):
    k += len(flipped) + ("a" in flipped)  # so that each case compiles
    a = whole_numbers(k, m).T if "a" in flipped else whole_numbers(m, k)
    b = whole_numbers(n, k).T if "b" in flipped else whole_numbers(k, n)
    assert count_calls(torch.mm, a, b) == 3


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3, 3), {"padding": 1}),
        ((1, 1), {}),
        ((1, 1), {"padding": (1, 0)}),
        ((3, 5), {"stride": (2, 3), "padding": (0, 2), "dilation": (2, 1)}),
        ((3, 3), {"groups": 4}),
    ],
)
def test_convolutions(kernel, options):
    batch = 2 * torch.multiprocessing.cpu_count() + 1  # which the threads share unevenly
    x = whole_numbers(batch, 32, 24, 21)
    weight = whole_numbers(40, 32 // options.get("groups", 1), *kernel)
    operands = x, weight, whole_numbers(40)
    assert count_calls(lambda *operands: F.conv2d(*operands, **options), *operands) == 3


@pytest.mark.parametrize(
    ("channels", "outputs", "size", "kernel", "stride"),
    [
        (520, 600, (8, 9), 1, 1),
        (520, 600, (3, 2), 1, 1),
        (520, 600, (5, 6), 1, (2, 3)),
        (64, 70, (35, 36), 1, 2),
        (200, 150, (5, 4), 3, 1),
    ],
)
def test_convolutions_with_large_weights_or_one_pixel(channels, outputs, size, kernel, stride):
    x = whole_numbers(2 * torch.multiprocessing.cpu_count() + 1, channels, *size)
    weight = whole_numbers(outputs, channels, kernel, kernel)
    assert count_calls(lambda x, weight: F.conv2d(x, weight, stride=stride), x, weight) == 3


def test_a_tensor_that_lives_in_its_host_copy_shares_it_with_nothing():
    source = whole_numbers(300, 300)
    original, x = source.clone(), source.to("xla")
    twin, read = x.clone(), x.cpu()
    for _ in range(4):
        y = source.to("xla").add_(1)
        x.add_(1)
        torch_xla.sync()
        assert torch.equal(y.cpu(), original + 1)
    assert torch.equal(x.cpu(), original + 4)
    assert all(torch.equal(it, original) for it in (source, twin.cpu(), read))


@pytest.mark.long
def test_steps_reuse_their_memory_until_it_is_given_back():
    code = """
        import resource, torch, torch_xla
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        x = torch.ones(2**23, device="xla")
        faults = []
        for _ in range(40):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            y = x + 1
            torch_xla.sync(wait=True)
            del y
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        kept = resident()
        torch.xla.empty_cache()
        print(sorted(faults)[20] < 16, kept - resident() >= x.nbytes)
    """
    assert run_python(code).stdout.strip() == "True True"


def test_xla_keeps_what_is_small_double_or_transposed():
    assert count_calls(torch.mm, whole_numbers(9, 7), whole_numbers(7, 5)) == 0
    double = whole_numbers(90, 90, dtype=torch.float64)
    assert count_calls(torch.mm, double, double) == 0
    images, weight = whole_numbers(4, 32, 16, 16), whole_numbers(32, 32, 3, 3)
    assert count_calls(F.conv_transpose2d, images, weight) == 0


def test_the_users_thread_count_stays():
    threads = torch.get_num_threads()
    x = torch.ones(300, 300, device="xla")
    assert (x @ x).sum().item() == 300**3
    assert torch.get_num_threads() == threads


@pytest.mark.long
@pytest.mark.parametrize("variable", ["PODLING_ONLY_XLA", "XLA_USE_SPMD"])
def test_programs_for_other_devices_have_no_call(variable):
    code = """
        import torch, torch_xla
        from podling import _engine
        x = torch.ones(300, 300, device="xla")
        _engine.start_keeping_modules()
        print((x @ x).sum().item(), *_engine.stop_keeping_modules())
    """
    printed = run_python(code, {variable: "1"}).stdout
    assert printed.startswith("27000000.0")
    assert "dot_general" in printed
    assert CALL not in printed
