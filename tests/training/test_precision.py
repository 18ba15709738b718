"""Autocast, the precision of products, and float32 held as bfloat16."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from parity import compiled_modules, no_fallback, run_python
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


def test_amp_autocast_takes_a_device_and_defaults_to_bfloat16():
    x = torch.ones(2, 2).to("xla")
    with amp.autocast(torch_xla.device()):
        assert (x @ x).dtype == torch.bfloat16
        with amp.autocast(torch_xla.device(), enabled=False):
            assert (x @ x).dtype == torch.float32


def test_matmul_precision_reaches_the_program():
    run = run_python("""
        import re, torch
        torch.set_float32_matmul_precision("high")
        import torch_xla
        from podling import _engine
        x = torch.ones(2, 2).to("xla")
        for precision in (None, "highest", "medium"):
            if precision:
                torch.set_float32_matmul_precision(precision)
            _engine.start_keeping_modules()
            (x @ x).cpu()
            found = re.search(r"precision (\\w+)", _engine.stop_keeping_modules()[0])
            print(found[1] if found else "DEFAULT")
    """)
    assert run.stdout.split() == ["HIGH", "HIGHEST", "DEFAULT"], run.stderr


@pytest.mark.parametrize(
    ("variable", "double_held_as"),
    [("XLA_USE_BF16", torch.bfloat16), ("XLA_DOWNCAST_BF16", torch.float32)],
)
def test_tensors_are_held_narrow_once_the_variable_is_set(monkeypatch, variable, double_held_as):
    x = torch.linspace(1, 2, 7, dtype=torch.float64)
    earlier = x.float().to("xla")
    monkeypatch.setenv(variable, "1")
    single, double = x.float().to("xla"), x.to("xla")
    assert (single.dtype, double.dtype) == (torch.float32, torch.float64)
    assert torch.equal(single.cpu(), x.float().bfloat16().float())
    assert torch.equal(double.cpu(), x.to(double_held_as).double())
    assert torch.equal(earlier.cpu(), x.float())
    assert torch.equal((earlier + single).cpu(), (x.float() + single.cpu()).bfloat16().float())
    assert (torch.tensor(256.0).to("xla") + 1).item() == 257
    monkeypatch.delenv(variable)
    assert torch.equal(x.float().to("xla").cpu(), x.float())


def test_a_model_held_in_bfloat16_learns(monkeypatch):
    monkeypatch.setenv("XLA_USE_BF16", "1")
    torch.manual_seed(0)
    model, x = nn.Linear(4, 1).to("xla"), torch.randn(32, 4).to("xla")
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    with no_fallback(), compiled_modules() as modules:
        for _ in range(80):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), x.sum(1, keepdim=True))
            loss.backward()
            optimizer.step()
        assert loss.item() < 0.01
    signature = modules[-1].splitlines()[1]
    assert "xbf16>" in signature
    assert "xf32>" not in signature
    monkeypatch.delenv("XLA_USE_BF16")
    torch.empty(1, device="xla")  # a new tensor reads the variable again
