"""The ops of `torch.ops.xla`, pure modules, composites and plugins."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from podling.runtime import plugins
from support.jobs import run_script
from support.parity import assert_parity, no_fallback, run_python
from torch_xla.distributed.spmd.xla_sharding import EinsumLinear
from torch_xla.experimental import custom_kernel, splash_attention
from torch_xla.experimental.assume_pure import (
    PureModule,
    assume_pure,
    assume_pure_torch,
    j2t_autograd,
)
from torch_xla.experimental.pytreeify import pytreeify
from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call
from torch_xla.experimental.xla_marker import deserialize_composite_attr, serialize_composite_attr

long = pytest.mark.long
ops = torch.ops.xla


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(function, expected, *inputs):
    """Also as a compiled graph."""
    compiled = torch.compile(lambda *args: function(*args), backend="openxla", fullgraph=True)
    for each in (function, compiled):
        with no_fallback():
            found = each(*(it.to("xla") for it in inputs))
        torch.testing.assert_close(found.cpu(), expected)
    torch.compiler.reset()


@long
def test_attention_ops():
    q, k, v = torch.randn(3, 2, 2, 8, 4)
    causal = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1)
    check(lambda *qkv: ops.flash_attention(*qkv, True), causal, q, k, v)
    config = splash_attention.SplashAttentionConfig().to_json()
    found = splash_attention.SplashAttention.apply(*(it.to("xla") for it in (q, k, v)), config)
    torch.testing.assert_close(found.cpu(), causal)

    # Each sequence has two pages of four keys, and the second only six keys.
    pages = [it.transpose(0, 1).reshape(2, 4, 4, 4) for it in (k, v)]
    lengths, table = torch.tensor([8, 6]), torch.tensor([[0, 1], [2, 3]])
    queries, last = (
        torch.stack([it[0, :, 5:], it[1, :, 3:6]]).transpose(1, 2) for it in (q, causal)
    )
    cache = *pages, lengths, table
    check(lambda *args: ops.paged_attention(*args, 1), last[:, 2], queries[:, 2], *cache)
    counts = torch.tensor([3, 3])
    several = ops.multi_queries_paged_attention
    check(lambda *args: several(*args, 1, 1, True), last, queries, *cache, counts)
    joined = torch.stack(pages, 1).flatten(0, 1).permute(1, 2, 0, 3)
    ragged = queries.flatten(0, 1), joined, lengths, table, torch.tensor([0, 3, 6])
    check(
        lambda *args: ops.ragged_paged_attention(*args, use_kernel=False),
        last.flatten(0, 1),
        *(*ragged, torch.tensor([2])),
    )


@long
def test_products():
    lhs, rhs, sizes = torch.randn(8, 4), torch.randn(4, 4, 4), torch.tensor([2, 3, 1, 2])
    whole = torch.cat([a @ b for a, b in zip(lhs.split(sizes.tolist()), rhs, strict=True)])
    check(ops.gmm, whole, lhs, rhs, sizes)
    middle, offset = F.pad(whole[2:6], (0, 0, 2, 2)), torch.tensor(1)
    check(lambda *args: ops.gmm(*args[:3], None, args[3]), middle, lhs, rhs[1:3], sizes, offset)
    expected = torch.stack([lhs[rows].T @ whole[rows] for rows in (slice(2, 5), slice(5, 6))])
    operands = [it.to("xla") for it in (lhs.T, whole, sizes)]
    found = custom_kernel.tgmm(*operands, group_offset=offset.to("xla"), num_actual_groups=2)
    torch.testing.assert_close(found.cpu(), expected)

    w, scale = torch.randint(-127, 127, (3, 4), dtype=torch.int8), torch.rand(3) / 127
    check(ops.quantized_matmul_int8, lhs @ (w * scale[:, None]).T, lhs, w, scale)
    with torch_xla.utils.buffer_donor_context.alias_with_buffer_donor_config():
        check(lambda x: ops.dynamo_set_buffer_donor_(x, True) + 1, lhs + 1, lhs)


@long
def test_quantize_and_dequantize():
    from torch_xla.experimental import quantized

    x, scales, zeros = torch.randn(3, 8), torch.rand(3) / 20 + 0.01, torch.tensor([0, 3, -2])
    levels = -128, 127, torch.int8

    def round_trips(x, scales, zeros):
        whole = quantized.xla_quantize_per_tensor(x, 0.02, 1, *levels)
        rows = quantized.xla_quantize_per_channel(x, scales, zeros, 0, *levels)
        back = torch.ops.quantized_decomposed.dequantize_per_tensor(whole, 0.02, 1, *levels)
        return back, quantized.xla_dequantize_per_tensor(rows, scales, zeros, 0, *levels)

    assert_parity(round_trips, x, scales, zeros)


def test_pytreeify():
    @pytreeify
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, pair, scale):
            ctx.save_for_backward(pair["a"], pair["b"])
            ctx.scale = scale
            return {"product": pair["a"] * pair["b"] * scale}

        @staticmethod
        def backward(ctx, grads):
            a, b = (it * grads["product"] * ctx.scale for it in ctx.saved_tensors)
            return {"b": a, "a": b}, None

    a, b = (torch.randn(3).to("xla").requires_grad_() for _ in range(2))
    Product.apply({"a": a, "b": b}, 2)["product"].sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == tuple((it.cpu() * 2).tolist() for it in (b, a))


@long
def test_a_pure_module_trains_and_is_traced_once():
    plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    pure, traces, x = PureModule(copy.deepcopy(plain)).to("xla"), [], torch.randn(2, 4)
    pure._module.register_forward_hook(lambda *_: traces.append(1))
    for model, given in ((plain, x), (pure, x.to("xla"))):
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            model(given).sum().backward()
            optimizer.step()
    assert len(traces) == 1
    torch.testing.assert_close(copy.deepcopy(pure)(x.to("xla")).cpu(), plain(x))


@long
def test_a_seed_as_an_argument():
    noisy, x = assume_pure(torch.rand_like, add_rng_seed_argument=True), torch.ones(8).to("xla")
    first, second, third = (noisy(x, rng_seed=seed).tolist() for seed in (1, 2, 1))
    assert first == third != second
    with pytest.raises(AssertionError, match="rng_seed"):
        noisy(x)
    assert_parity(assume_pure_torch(torch.sin), torch.randn(3))


@long
def test_jax_functions_and_types():
    jnp = pytest.importorskip("jax.numpy")
    sine, x = j2t_autograd(jnp.sin), torch.randn(3, requires_grad=True)
    assert_parity(lambda x: sine(x) if x.is_xla else x.sin(), x)
    struct = custom_kernel.to_jax_shape_dtype_struct(x.bfloat16())
    assert (struct.shape, struct.dtype) == ((3,), jnp.bfloat16)


@long
def test_a_custom_call():
    a = torch.randn(4, 3)
    packed, _ = stablehlo_custom_call([a.to("xla")], "Qr", [(4, 3), (3,)], [a.dtype] * 2)
    torch.testing.assert_close(packed.cpu(), torch.geqrf(a)[0])
    with pytest.raises(NotImplementedError, match="side effect"):
        stablehlo_custom_call([a.to("xla")], "Qr", [(4, 3)], [a.dtype], has_side_effect=True)


@long
@pytest.mark.parametrize("strict", [False, True])
def test_marked_patterns_become_composites(strict):
    pytest.importorskip("jax")
    from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x):
            attributes = {"scale": 0.5, "heads": 2, "kind": 'a"b', "causal": True, "dims": [0, 1]}
            outer = StableHLOCompositeBuilder("test.block", attributes)
            x, y = outer.mark_inputs(x, x.exp())
            inner = StableHLOCompositeBuilder("test.softmax")
            weights = inner.mark_outputs(inner.mark_inputs(self.linear(x)).softmax(-1))
            first, second = outer.mark_outputs(weights * y, weights.tanh())
            return first - second

    model, x = nn.Sequential(Block(), Block()), torch.randn(3, 4)
    program = torch.export.export(model, (x,), strict=strict)
    module = torch_xla.stablehlo.exported_program_to_stablehlo(program)
    torch.testing.assert_close(module(x).cpu(), model(x))
    text = module.get_stablehlo_text()
    main = text.split("func.func")[1]
    assert re.findall(r'composite "(\S+)"', main) == ["test.block"] * 2
    assert text.count('composite "test.softmax"') == 2
    assert "dot_general" not in main
    assert "custom_call" not in text
    assert "heads = 2 : i64" in main
    assert "causal = true" in main
    assert "dense<[0, 1]>" in main
    block = Block()
    assert_parity(lambda x: block.to(x.device)(x), x.requires_grad_())
    with pytest.raises(ValueError, match="attr"):
        StableHLOCompositeBuilder("test.block", {"dims": [1, "a"]})


@long
def test_a_registered_plugin_runs(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import torch, torch_xla
from torch_xla.experimental import plugins

class Mine(plugins.DevicePlugin):
    def library_path(self):
        return {plugins._PLUGINS["CPU"].find()!r}

    def configure_multiprocess(self, local_rank, local_world_size):
        self.count = local_world_size + 1

    def client_create_options(self):
        return {{"cpu_device_count": self.count}}

def main(ordinal):
    if ordinal == 1:
        print(torch_xla.device_count(), (torch.ones(1).to("xla") + 1).item())
        print(type(plugins.default()).__name__, plugins.using_dynamic_plugins())

plugins.use_dynamic_plugins()
plugins.register_plugin("mine", Mine())
torch_xla.launch(main, start_method="fork")
""")
    done = run_script(tmp_path / "script.py", PJRT_DEVICE="MINE")
    assert done.stdout.split() == ["2", "2.0", "Mine", "True"], done.stderr


@long
@pytest.mark.parametrize(
    "start", ["xmp.spawn(main, nprocs=1)", "torch_xla.launch(main, debug_single_process=True)"]
)
def test_an_installed_plugin_is_configured_for_a_single_process(start, tmp_path):
    (record := tmp_path / "vendor-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: vendor\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[torch_xla.plugins]\nmine = vendor:Mine\n")
    (tmp_path / "vendor.py").write_text(f"""
from torch_xla.experimental import plugins

class Mine(plugins.DevicePlugin):
    def library_path(self):
        return {plugins._PLUGINS["CPU"].find()!r}

    def configure_single_process(self):
        print("single")
        self.count = 1

    def client_create_options(self):
        return {{"cpu_device_count": self.count}}
""")
    (tmp_path / "script.py").write_text(f"""
import torch, torch_xla
import torch_xla.distributed.xla_multiprocessing as xmp
from torch_xla.experimental import plugins

def main(ordinal):
    print((torch.ones(1).to("xla") + 1).item(), type(plugins.default()).__name__)

plugins.register_installed_plugins()
{start}
""")
    done = run_script(tmp_path / "script.py", PJRT_DEVICE="MINE")
    assert done.stdout.split() == ["single", "2.0", "Mine"], done.stderr


@long
def test_a_composites_attributes_come_back():
    attr = {"scale": 0.5, "heads": 2, "kind": 'a"b', "causal": True, "dims": [0, 1]}
    assert repr(deserialize_composite_attr(serialize_composite_attr(attr))) == repr(attr)
    assert deserialize_composite_attr(serialize_composite_attr(None)) is None

    def scaled(x):
        return x * deserialize_composite_attr(serialize_composite_attr({"scale": 0.5}))["scale"]

    check(scaled, torch.full((3,), 0.5), torch.ones(3))


@long
@pytest.mark.parametrize("bias", [False, True])
def test_einsum_linear(bias):
    layer, plain = EinsumLinear(4, 3, bias=bias), nn.Linear(4, 3, bias=bias)
    layer.load_state_dict(plain.state_dict())

    def with_gradients(x):
        model = layer.to("xla") if x.is_xla else plain
        return (y := model(x)).detach(), torch.autograd.grad(y.sin().sum(), [*model.parameters()])

    assert_parity(with_gradients, torch.randn(2, 5, 4))


@long
def test_the_process_group_under_its_old_scheme():
    script = """
        import torch, torch.distributed as dist
        import torch_xla.experimental.pjrt_backend
        from torch_xla.distributed.xla_backend import new_xla_process_group
        dist.init_process_group("xla", init_method="pjrt://")
        output, options = torch.zeros(2, device="xla"), dist.ReduceScatterOptions()
        new_xla_process_group([0]).reduce_scatter_coalesced([output], [[output + 3]], options)
        print(output.tolist())
    """
    done = run_python(script)
    assert done.stdout == "[3.0, 3.0]\n", done.stderr
