"""The ops and the FX passes for programs whose sizes are symbolic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.exports import Function, call
from support.parity import assert_parity
from torch_xla import stablehlo
from torch_xla.experimental import unbounded_dynamism_export as passes

aten, xla = torch.ops.aten, torch.ops.xla
pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exported(model, x):
    model = model if isinstance(model, nn.Module) else Function(model)
    sizes = torch.export.ShapesCollection()
    sizes[x] = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(model, (x,), dynamic_shapes=sizes)


def ops(program):
    return [str(it.target) for it in program.graph.nodes]


def on_device(program, x):
    options = stablehlo.StableHLOExportOptions(override_tracing_arguments=(x,))
    return call(stablehlo.exported_program_to_stablehlo(program, options), x)


def test_the_ops():
    def both(x, source):
        expanded = xla.dynamic_expand(x, [0, 2, 6], source, 1, 0)
        return expanded, xla.dynamic_view(expanded, [3, 0], source, 1, 1, 4)

    x, source = torch.randn(1, 2, 6, requires_grad=True), torch.ones(1, 5)
    torch.testing.assert_close(both(x, source), (x.expand(5, 2, 6), x.repeat(5, 1, 1).view(3, 20)))
    assert_parity(both, x, source)


def written_through_a_view(x):
    y = x.clone()
    y.view(x.shape[0] * 4, 6).add_(1)
    return y


WEIGHT, BIAS = torch.linspace(1, 2, 24).view(4, 6), torch.arange(4.0)
CASES = {
    "decompose_dynamic_shape_select": (
        lambda x: (x[:, -1], x.select(-1, 2), x[1]),
        "aten.select.int",
    ),
    "decompose_split_with_sizes": (lambda x: x.split([1, 5], -1), "aten.split_with_sizes.default"),
    "dynamic_unsqueeze_to_view": (lambda x: x.mT.unsqueeze(-1), "aten.unsqueeze.default"),
    "remove_no_op_slice": (lambda x: aten.slice(x, 0, 0, 2**63 - 1) + 1, "aten.slice.Tensor"),
    "decompose_dynamic_native_layer_norm": (
        lambda x: aten.native_layer_norm(x, [4, 6], WEIGHT, None, 0.1)[0],
        "aten.native_layer_norm.default",
    ),
    "decompose_dynamic_native_group_norm": (
        lambda x: aten.native_group_norm(x, BIAS - 1, BIAS, x.shape[0], 4, 6, 2, 0.1)[0],
        "aten.native_group_norm.default",
    ),
    "replace_dynamic_expand_with_xla_op": (
        lambda x: BIAS.expand(2, x.shape[0], -1) * 2,
        "aten.expand.default",
    ),
    "replace_dynamic_view_with_xla_op": (written_through_a_view, "aten.view.default"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pass_removes_its_op_and_keeps_the_results(name):
    function, op = CASES[name]
    program = exported(function, torch.randn(3, 4, 6))
    assert op in ops(program)
    getattr(passes, name)(program.graph_module)
    assert op not in ops(program)
    program.validate()
    x = torch.randn(5, 4, 6)
    torch.testing.assert_close(program.module()(x), function(x))
    torch.testing.assert_close(on_device(program, x), function(x))


def test_what_a_pass_cannot_express_stays():
    def function(x):
        _, mean, _ = aten.native_layer_norm(x, [6], None, None, 0.1)
        longer = F.pad(x, (0, 0, 0, 0, 0, 1)).view(x.shape[0] + 1, 24)
        return mean, longer, aten.slice(x, 1, 0, 2**63 - 1, 2) + 1, x[x > 0].unsqueeze(0)

    program = exported(function, torch.randn(3, 4, 6))
    before = ops(program)
    passes.process_exported_program_with_symbolic_input(program)
    assert [it for it in ops(program) if "aten" in it] == [it for it in before if "aten" in it]


def test_all_passes_on_bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=100, num_hidden_layers=1, **sizes)
    model, ids = transformers.BertModel(config).eval(), torch.randint(100, (5, 8))
    assert not passes.exported_program_has_symbolic_input_shape(torch.export.export(model, (ids,)))
    program = exported(model, ids[:3].clone()).run_decompositions()
    assert passes.exported_program_has_symbolic_input_shape(program)
    passes.process_exported_program_with_symbolic_input(program)
    assert {"xla.dynamic_view.default", "xla.dynamic_expand.default"} <= set(ops(program))
    assert "aten.native_layer_norm.default" not in ops(program)
    lookups = program.graph.find_nodes(op="call_function", target=aten.embedding.default)
    assert lookups[0].args[1].meta["val"].dim() == 1
    torch.testing.assert_close(program.module()(ids), model(ids))
    torch.testing.assert_close(on_device(program, ids), model(ids))
