"""What an export computes, and what cannot be exported."""

import collections
import json
import re
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.scan import scan

from support.exports import Function, call, export, run_in_jax
from support.parity import assert_parity, compiled_modules, compiles, run_python
from torch_xla import stablehlo
from torch_xla.experimental.xla_mlir_debuginfo import write_mlir_debuginfo
from torch_xla.stablehlo import StableHLOGraphModule

long = pytest.mark.long
Pair = collections.namedtuple("Pair", ["low", "high"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@torch.library.custom_op("exported::scale", mutates_args=(), device_types="cpu")
def scale(x: torch.Tensor, by: float, unit: str) -> torch.Tensor:
    return x * by


scale.register_fake(lambda x, by, unit: torch.empty_like(x))


def test_a_product_that_the_device_leaves_to_the_host_is_plain_stablehlo():
    model, x = torch.nn.Linear(256, 256), torch.randn(64, 256)
    torch.mm(x.to("xla"), model.weight.detach().to("xla").t())  # its plan must not be reused
    with compiled_modules() as compiled:
        module = export(model, x)
    assert not compiled
    text = module.get_stablehlo_text()
    assert "stablehlo.dot_general" in text
    assert "custom_call" not in text
    assert re.findall(r'arg_info = "(.*?)"', text) == ["weight", "bias", "args[0]"]
    assert b"StableHLO_v1.4.0" in module.get_stablehlo_bytecode()[:32]

    expected = model(x)
    torch.nn.init.zeros_(model.weight)
    torch.testing.assert_close(call(module, x), expected)
    before = compiles()
    for given in x.to("xla"), x.numpy():
        torch.testing.assert_close(call(module, given), expected)
    assert compiles() == before


def test_nested_arguments_and_results(tmp_path):
    def function(pair, times, unused, *, shift, mode):
        return {"pair": Pair(pair[0] * times, pair[1] + shift), "rest": [None, 3, mode, pair[0]]}

    a, b = torch.randn(2, 3)
    kwargs = {"shift": torch.tensor(2), "mode": "fast"}
    export(function, [a, b], 2, a + 1, kwargs=kwargs).save(tmp_path)
    module = StableHLOGraphModule.load(tmp_path)
    found = call(module, [b, a], 2, a, mode="fast", shift=torch.tensor(5))
    torch.testing.assert_close(found["pair"].high, a + 5)
    torch.testing.assert_close([found["pair"].low, found["rest"].pop()], [2 * b, b])
    assert found["rest"] == [None, 3, "fast"]

    for args, error, message in [
        (([a, b], 2), TypeError, r"takes args\[0\]\[0\], .*args\[2\], kwargs\['shift'\]"),
        (([a, b], 3, a), ValueError, r"args\[1\] is 3, but it was exported as the constant 2"),
        (([a, b], a, a), ValueError, "exported as the constant 2"),
        (([a, b[:2]], 2, a), ValueError, r"args\[0\]\[1\] is float32\[2\], .* float32\[3\]"),
        (([a.double(), b], 2, a), ValueError, r"is float64\[3\]"),
        (([a, 1.0], 2, a), ValueError, "is 1.0, but"),
    ]:
        with pytest.raises(error, match=message):
            module(*args, **kwargs)


def test_an_op_that_cannot_be_exported_is_named():
    model = torch.nn.Sequential(torch.nn.Tanh(), Function(lambda x: torch.linalg.eigvals(x)))
    with pytest.raises(RuntimeError) as raised:
        export(model, torch.randn(3, 3))
    first, _, rest = str(raised.value).partition("\n")
    assert re.match(r"Cannot export aten.\w*eig\S* in the module '1': .*no lowering", first)
    assert "self.function(*args, **kwargs)" in rest
    assert torch.ones(2, device="xla").sum().item() == 2


@long
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.unique(x), "unique.*size that depends on the data"),
        (lambda x: x[x > 0].sort()[0], "aten.sort.*size that depends on the data"),
        (lambda x: x[x > 0].softmax(0), "softmax.*size that depends on the data"),
        (lambda x: x[x > 0][-1], "select.*size that depends on the data"),
        (lambda x: torch.ones(x.argmax().item()), "full.*size that depends on the data"),
        (lambda x: scale(x, 2.0, "m"), "exported.scale.*custom_ops_allowed_in_graph"),
    ],
)
def test_reasons(function, message):
    with pytest.raises(RuntimeError, match=f"Cannot export .*{message}"):
        export(function, torch.randn(4))


@long
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.nonzero(),
        lambda x: torch.where(x > 0),
        lambda x: (x[x <= x.median()].max(), x[x >= x.median()].amin()),
        lambda x: (x[x > 0] * 2, x.masked_select(x[0] < 0), x[:, x[0] > 0].t()),
        lambda x: F.linear(x[x[:, 0] > 0], x).softmax(-1).reshape(-1, 2, 2),
        lambda x: (x[x > 0].log().sum(), x[x > 0].mean(), x[x < 0].prod(), (x[x > 0] > 1).any()),
        lambda x: (x[x[:, 0] > 0].mean(0), x[x[:, 0] > 0].mean(1), x.sum() / x[x > 0].shape[0]),
        lambda x: (x * x.max().item(), x.clamp(x.mean().item(), 0.9), x[x[:, 0].argmax().item()]),
        lambda x: torch.full((2,), (x > 0).sum().item() // 2 + 1),
        lambda x: torch.cond(x.sum() > 0, lambda x: x.log(), lambda x: x + torch.ones(3), (x,)),
        lambda x: torch.while_loop(lambda y: y.sum() < 99, lambda y: (y + x.abs() + 1,), (-x,)),
        lambda x: scan(lambda c, row: (c * row + 1, c.sin()), x[0] * 2, x),
    ],
)
def test_what_depends_on_the_data(function, tmp_path):
    export(function, torch.ones(4, 3)).save(tmp_path)
    module = StableHLOGraphModule.load(tmp_path)
    for x in torch.randn(4, 3), torch.rand(4, 3), -torch.rand(4, 3), torch.zeros(4, 3):
        torch.testing.assert_close(call(module, x), function(x), equal_nan=True)


@long
def test_buffers_and_inputs_are_updated(tmp_path):
    norm = torch.nn.BatchNorm1d(3)
    model = torch.nn.Sequential(Function(lambda x: x.mul_(2)), norm)
    module = export(model, torch.randn(8, 3))
    for x in torch.randn(2, 8, 3):
        given = x.clone()
        torch.testing.assert_close([call(module, given), given], [model(x), x])
    module.save(tmp_path)
    saved = StableHLOGraphModule.load(tmp_path)._bundle.state_dict
    torch.testing.assert_close(
        {k: torch.from_numpy(v) for k, v in saved.items()}, model.state_dict()
    )


@long
def test_random_numbers_follow_the_seed(tmp_path):
    module = export(lambda: (torch.rand(1000), F.dropout(torch.ones(1000)), torch.rand(1000)))
    torch.manual_seed(1)
    first, second = call(module), call(module)
    torch.manual_seed(1)
    torch.testing.assert_close(call(module), first)
    assert not any(map(torch.equal, [*first, first[0]], [*second, first[2]]))
    assert 0.45 < first[0].mean() < 0.55
    assert set(first[1].tolist()) == {0, 2}
    module.save(tmp_path)
    assert 0.45 < run_in_jax(tmp_path)[2].mean() < 0.55


@long
def test_one_example_for_two_arguments_is_warned_of():
    x = torch.ones(2)
    with pytest.warns(UserWarning, match="one tensor for several arguments"):
        export(torch.sub, x, x)


@long
def test_a_program_with_no_arguments():
    torch.testing.assert_close(call(export(lambda: torch.arange(3))), torch.arange(3))


@long
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 5, 16)),
        (lambda: torch.nn.LSTM(4, 5, 2, bidirectional=True), (6, 2, 4)),
        (lambda: torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), (2, 3, 6, 6)),
        (lambda: Function(lambda x: F.scaled_dot_product_attention(x, x, x)), (1, 2, 2048, 8)),
        (lambda: Function(torch.autocast("cpu")(lambda x: x @ x)), (4, 4)),
        (lambda: Function(lambda x: (x.roll(1), x[:0], x + torch.tensor([1.0, 2.0]))), (3, 2)),
    ],
)
def test_layers(make, shape):
    model, x = make().eval(), torch.randn(shape)
    module = export(model, x)
    assert "custom_call" not in module.get_stablehlo_text()
    torch.testing.assert_close(call(module, x), model(x))


@long
def test_a_model_on_the_device_in_the_middle_of_a_step():
    model, x = torch.nn.Linear(3, 2).to("xla"), torch.randn(4, 3, device="xla")
    pending = model(x)
    torch.testing.assert_close(call(export(model, x), x), pending.cpu())


@long
@pytest.mark.parametrize("variable", ["XLA_USE_SPMD", "PODLING_INTERPRET_KERNELS"])
def test_the_device_makes_no_difference(variable):
    code = """
        import torch, torch.nn.functional as F
        from torch_xla.stablehlo import exported_program_to_stablehlo
        class Attention(torch.nn.Module):
            def forward(self, x):
                return F.scaled_dot_product_attention(x, x, x, is_causal=True)
        x = torch.randn(1, 2, 128, 64)
        module = exported_program_to_stablehlo(torch.export.export(Attention(), (x,)))
        torch.testing.assert_close(module(x).cpu(), Attention()(x))
        print(module.get_stablehlo_text())
    """
    plain, other = run_python(code), run_python(code, {variable: "1"})
    assert other.returncode == 0, other.stderr
    assert other.stdout == plain.stdout


@long
def test_dynamic_sizes_must_be_chosen():
    model, x = (
        torch.nn.Sequential(torch.nn.Flatten(0, 1), torch.nn.Linear(3, 2)),
        torch.randn(7, 2, 3),
    )
    batch = torch.export.Dim("batch", max=8)
    program = torch.export.export(model, (x[:4],), dynamic_shapes=({0: batch},))
    with pytest.raises(RuntimeError, match=r"args\[0\].*dynamic.*override_tracing_arguments"):
        stablehlo.exported_program_to_stablehlo(program)
    options = stablehlo.StableHLOExportOptions(override_tracing_arguments=(x,))
    module = stablehlo.exported_program_to_stablehlo(program, options)
    torch.testing.assert_close(call(module, x), model(x))
    options.override_tracing_arguments = (torch.randn(9, 2, 3),)
    with pytest.raises(RuntimeError, match="<= 8"):
        stablehlo.exported_program_to_stablehlo(program, options)
    with pytest.raises(TypeError, match=r"got a Sequential.*torch\.export\.export"):
        stablehlo.exported_program_to_stablehlo(model)


@long
def test_custom_calls_are_kept_but_never_run(tmp_path):
    x, unit = torch.randn(3), '"} %0 \n é'
    module = export(
        lambda x: scale(x, 2.0, unit).sin(), x, custom_ops_allowed_in_graph={"exported"}
    )
    module.save(tmp_path)
    loaded = StableHLOGraphModule.load(tmp_path)
    pattern = r'custom_call @exported.scale.default\(%arg0\).*backend_config = "(.*?)"'
    config = re.search(pattern, loaded.get_stablehlo_text())[1]
    config = re.sub(r"\\(\\|22)", lambda it: '"' if it[1] == "22" else "\\", config)
    assert json.loads(config) == {"by": 2.0, "unit": unit}
    with pytest.raises(RuntimeError, match=r"custom calls \['exported.scale.default'\]"):
        loaded(x)


@long
def test_metadata_and_text_are_optional():
    model, x = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Sigmoid()), torch.randn(3)
    assert export(model, x, include_human_readable_text=False).get_stablehlo_text() is None
    assert __file__.encode() not in export(Function(model), x).get_stablehlo_bytecode()
    module = export(model, x, export_node_metadata=True)
    text = module.get_stablehlo_text()
    assert re.search(r"stablehlo.logistic .* loc\(.*activation.Sigmoid", text)
    torch.testing.assert_close(call(module, x), model(x))


@long
@pytest.mark.parametrize("strict", [False, True])
def test_debuginfo_is_the_location_of_the_ops_that_made_its_tensor(strict):
    odd = 'é") loc("\\\n\0 %0 = {}'

    def function(x):
        x = write_mlir_debuginfo(x @ x, "product").exp()
        write_mlir_debuginfo(x, "dropped")
        x = write_mlir_debuginfo(x.sort()[0], "first of two").sin()
        x = write_mlir_debuginfo(x.flatten(), "view").cos()
        x = torch.cond(
            x[0] > 0, lambda x: write_mlir_debuginfo(x.tanh(), "branch") + 1, torch.abs, (x,)
        )
        return write_mlir_debuginfo(x.floor(), odd)

    x = torch.randn(3, 3)
    program = torch.export.export(Function(function), (x,), strict=strict)
    module = stablehlo.exported_program_to_stablehlo(program)
    torch.testing.assert_close(call(module, x), function(x))
    text = module.get_stablehlo_text()
    found = dict(re.findall(r'stablehlo\.(\w+) .* loc\("([^"]*)"\)$', text, re.MULTILINE))
    expected = {"dot_general": "product", "exponential": "dropped", "tanh": "branch"}
    assert found.items() >= expected.items()
    assert not found.keys() & {"sine", "cosine"}
    assert {"first of two", "view"} <= set(found.values())
    assert re.sub(rb"\\(\\|..)", unescape, found["floor"].encode()).decode() == odd
    assert odd.encode() in module.get_stablehlo_bytecode()
    assert_parity(lambda x: write_mlir_debuginfo(x, "elsewhere") * x, x.requires_grad_())


def unescape(match):
    return b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode())


def test_a_saved_model_without_tensorflow(monkeypatch, tmp_path):
    from torch_xla.tf_saved_model_integration import save_torch_module_as_tf_saved_model

    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ModuleNotFoundError, match="pip install tensorflow"):
        save_torch_module_as_tf_saved_model(torch.nn.ReLU(), (torch.ones(1),), tmp_path)
