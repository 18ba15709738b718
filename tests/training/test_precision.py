"""Autocast, the precision of products, and XLA_USE_BF16."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from support.parity import compiled_modules, no_fallback, run_python
from torch_xla import amp


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_narrows_products_and_widens_losses(dtype):
    torch.manual_seed(0)
    layer, x = nn.Linear(8, 4), torch.randn(3, 8)
    expected = F.linear(x.to(dtype), layer.weight.to(dtype), layer.bias.to(dtype))
    layer.to("xla")
    with no_fallback(), compiled_modules() as modules, torch.autocast("xla", dtype=dtype):
        out = layer(x.to("xla"))
        loss = F.cross_entropy(out, torch.tensor([0, 1, 2]).to("xla"))
        assert (out.softmax(1).dtype, loss.dtype) == (torch.float32, torch.float32)
        loss.backward()
        torch.testing.assert_close(out.cpu(), expected)
    assert layer.weight.grad.dtype == torch.float32
    narrow = "bf16" if dtype is torch.bfloat16 else "f16"
    products = [line for line in modules[0].splitlines() if "dot_general" in line]
    assert products
    assert all(line.split("->")[-2].count(f"x{narrow}>") == 2 for line in products)


@pytest.mark.parametrize("name", ["linalg_cholesky", "linalg_matrix_sqrth", "trace"])
@pytest.mark.filterwarnings("ignore:.*ran on the CPU")
def test_autocast_widens_what_the_cpu_does(name):
    if not hasattr(torch.ops.aten, name):
        pytest.skip("this torch lacks the op")
    op, x = getattr(torch.ops.aten, name), 4 * torch.eye(3, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        expected = op(x)
    with torch.autocast("xla"):
        result = op(x.to("xla"))
    torch.testing.assert_close(result.cpu(), expected)


def test_amp_autocast_takes_a_device_and_defaults_to_bfloat16():
    x = torch.ones(2, 2).to("xla")
    with amp.autocast(torch_xla.device()):
        assert (x @ x).dtype == torch.bfloat16
        with amp.autocast(torch_xla.device(), enabled=False):
            assert (x @ x).dtype == torch.float32


def test_a_tpu_follows_pytorchs_settings_and_says_once_that_the_default_is_slow():
    run = run_python(
        """
        import re, torch, torch_xla
        from podling import _engine
        def show(size):
            _engine.start_keeping_modules()
            x = torch.ones(1, 1, size, size).to("xla")
            (x @ x + torch.nn.functional.conv2d(x, x[..., :1, :1])).cpu()
            print(*re.findall(r"precision_config = ..stablehlo<precision (\\w+)",
                              _engine.stop_keeping_modules()[0]))
        show(256)
        torch.backends.cudnn.allow_tf32 = False
        show(257)
        torch.backends.cudnn.allow_tf32 = True
        for size, precision in enumerate(("high", "medium", "highest"), 2):
            torch.set_float32_matmul_precision(precision)
            show(size)
        torch.backends.cuda.matmul.allow_tf32 = True
        show(5)
        """,
        {"PODLING_INTERPRET_KERNELS": "1", "PJRT_DEVICE": "CPU"},
    )
    assert run.stdout.splitlines() == [
        *("HIGHEST HIGH", "HIGHEST HIGHEST", "HIGH HIGH"),
        *("DEFAULT DEFAULT", "HIGHEST HIGH", "HIGH HIGH"),
    ], run.stderr
    assert run.stderr.count("PrecisionWarning") == 1


@pytest.fixture(params=["XLA_USE_BF16"])
def variable(request, monkeypatch):
    monkeypatch.setenv(request.param, "1")
    yield
    monkeypatch.delenv(request.param)
    torch.empty(1, device="xla")  # a new tensor reads the variable again


@pytest.mark.parametrize("variable", ["XLA_USE_BF16", "XLA_DOWNCAST_BF16"], indirect=True)
def test_the_variable_narrows_products_and_their_activations(variable):
    torch.manual_seed(0)
    layer, x = nn.Linear(8, 4, bias=False), torch.randn(3, 8)
    with torch.autocast("cpu"):
        expected = F.gelu(layer(x)).float()
    with no_fallback():
        actual = F.gelu(layer.to("xla")(x.to("xla")))
    assert actual.dtype == torch.float32
    assert torch.equal(actual.cpu(), expected)
    doubles = x.double() / 3
    assert torch.equal(doubles.to("xla").cpu(), doubles.float().double())


@pytest.mark.usefixtures("variable")
def test_the_variable_rounds_no_position_mask_counter_or_random_number():
    def compute(device):
        positions = torch.arange(4097.0, device=device)
        angles = torch.tensor([[1.0], [0.37]]).to(device) @ positions[None]
        count = torch.full((1,), 256.0, device=device).add_(1)
        mask = torch.full((1, 2, 2), torch.finfo(torch.float32).min, device=device)
        ones = torch.ones(1, 2, 2, device=device)
        return angles, count, (ones @ ones + mask).softmax(-1), torch.baddbmm(mask, ones, ones)

    torch.testing.assert_close(compute("xla"), compute("cpu"), check_device=False)
    assert torch.rand(20_000, device="xla").cpu().unique().numel() > 19_000


@pytest.mark.usefixtures("variable")
def test_under_the_variable_small_updates_move_the_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(True), nn.Flatten(), nn.Linear(16, 1))
    x, moved = torch.randn(32, 4, 4), []
    for device in ("xla", "cpu"):
        own = copy.deepcopy(model).to(device)
        optimizer = torch.optim.SGD(own.parameters(), lr=2e-5, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                (own(x.to(device)).float() - 1).square().mean().backward()
            optimizer.step()
        moved.append(own[3].weight.detach().cpu() - model[3].weight.detach())
    torch.testing.assert_close(*moved, rtol=2**-6, atol=0)


def test_on_a_tpu_the_variable_leaves_an_outer_product_exact():
    run = run_python(
        """
        import re, torch, torch_xla
        from podling import _engine
        for inner in (1, 2):
            _engine.start_keeping_modules()
            (torch.ones(4, inner).to("xla") @ torch.ones(inner, 4).to("xla")).cpu()
            print(re.search(r"precision (\\w+)", _engine.stop_keeping_modules()[0])[1])
        """,
        {"PODLING_INTERPRET_KERNELS": "1", "PJRT_DEVICE": "CPU", "XLA_USE_BF16": "1"},
    )
    assert run.stdout.split() == ["HIGHEST", "DEFAULT"], run.stderr
