"""Every op that PyTorch tags as core ATen exports, and gives the CPU's results in plain JAX."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support.exports import Function, call, run_in_jax
from torch_xla import stablehlo

pytestmark = pytest.mark.long

aten = torch.ops.aten


def operands():
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape):
        return 0.1 + 0.8 * torch.rand(shape, generator=generator)

    return {
        "x": uniform(4, 4),
        "y": uniform(4, 4) - 0.5,
        "v": uniform(4),
        "image": uniform(2, 4, 6, 6),
        "video": uniform(1, 2, 4, 4, 4),
        "kernel": uniform(4, 4, 3, 3),
        "ids": torch.randint(4, (4, 4), generator=generator),
        "order": torch.randperm(4, generator=generator),
        "mask": uniform(4, 4) > 0.5,
    }


def calls(x, y, v, image, video, kernel, ids, order, mask):
    """The arguments of each op. A last dict holds keywords."""
    groups = {
        "abs acos alias any asin asinh atan atanh ceil clone cos cosh elu erf exp expm1 floor gelu "
        "hardtanh isinf isnan leaky_relu log1p mean neg prod reciprocal relu round sigmoid sign "
        "sin sinh tan tanh trunc diagonal sort _pdist_forward var.correction sym_numel "
        "sym_storage_offset sym_is_contiguous": (y,),
        "log log10 log2 rsqrt sqrt": (x,),
        "acosh": (x + 1,),
        "add.Tensor atan2 copy div.Tensor fmod.Tensor maximum minimum mm mul.Tensor clamp.Tensor "
        "pow.Tensor_Tensor remainder.Tensor sub.Tensor": (x, y),
        "add.Scalar clamp div.Scalar fill.Scalar fmod.Scalar full_like mul.Scalar "
        "pow.Tensor_Scalar remainder.Scalar sub.Scalar": (x, 0.3),
        "bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor eq.Tensor ge.Tensor gt.Tensor "
        "le.Tensor lt.Tensor ne.Tensor logical_and logical_or logical_xor": (ids, order),
        "bitwise_and.Scalar bitwise_or.Scalar bitwise_xor.Scalar eq.Scalar ge.Scalar gt.Scalar "
        "le.Scalar lt.Scalar ne.Scalar": (ids, 2),
        "bitwise_not logical_not nonzero": (mask,),
        "any.dim argmax argmin cumsum max.dim min.dim prod.dim_int topk unsqueeze squeeze.dim "
        "sym_size.int sym_stride.int": (x, 1),
        "amax amin any.dims flip mean.dim squeeze.dims sum.dim_IntList var.dim": (x, [1]),
        "_softmax _log_softmax": (x, 1, False),
        "adaptive_avg_pool1d avg_pool1d": (image[0], [4]),
        "_adaptive_avg_pool2d avg_pool2d max_pool2d_with_indices reflection_pad1d": (
            image[0],
            [4, 2],
        ),
        "_adaptive_avg_pool3d avg_pool3d max_pool3d_with_indices": (video, [3, 2, 2]),
        "constant_pad_nd reflection_pad2d replication_pad2d": (image, [1, 2, 0, 1]),
        "reflection_pad3d replication_pad3d": (video, [1, 2, 0, 1, 1, 1]),
        "view resize_": (x.clone(), [2, 8]),
        "expand repeat": (v, [3, 4]),
        "scatter.src scatter_add": (x, 1, order.expand(4, 4), y),
        "empty.memory_format rand randn": ([2, 3],),
        "select.int slice.Tensor": (x, 1, 2),
    }
    pooled, winners = aten.max_pool2d_with_indices(image, [2, 2])
    window = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    every = [True] * 3
    group_stats = x[:2, :2].contiguous(), y[:2, :2].contiguous()
    return {name: it for names, it in groups.items() for name in names.split()} | {
        "view": (x, [2, 8]),
        "_adaptive_avg_pool2d_backward": (pooled, image),
        "_cdist_forward": (x, y, 3.0, None),
        "_embedding_bag": (x, ids.flatten(), torch.tensor([0, 5])),
        "_fft_c2r": (torch.complex(x, y), [1], 0, 7),
        "_fft_r2c": (x, [1], 0, True),
        "_local_scalar_dense": (v[0],),
        "_native_batch_norm_legit": (image, v, v, v.clone(), v.clone(), True, 0.1, 1e-5),
        "_native_batch_norm_legit.no_stats": (image, v, v, True, 0.1, 1e-5),
        "_native_batch_norm_legit_no_training": (image, v, v, v, v, 0.1, 1e-5),
        "_to_copy": (x, {"dtype": torch.float16}),
        "addmm": (v, x, y),
        "arange.start_step": (1, 9, 2),
        "as_strided": (x, [3, 2], [2, 3], 1),
        "atan2.out": (x, y, {"out": torch.empty(4, 4)}),
        "avg_pool2d_backward": (pooled, image, [2, 2], [2, 2], [0, 0], False, True, None),
        "bmm": (image[0], image[1]),
        "cat": ([x, y], 1),
        "col2im": (x[None], [3, 3], [2, 2], [1, 1], [0, 0], [1, 1]),
        "convolution": (image, kernel, v, *window),
        "convolution_backward": (image, image, kernel, [4], *window, every),
        "div.Scalar_mode": (y, 0.3, {"rounding_mode": "floor"}),
        "div.Tensor_mode": (x, y, {"rounding_mode": "trunc"}),
        "embedding": (x, ids),
        "embedding_dense_backward": (x, order, 5, -1, False),
        "empty_strided": ([2, 3], [1, 2]),
        "full": ([2, 3], 1.5),
        "gather": (x, 1, ids),
        "grid_sampler_2d": (image, video[0, ..., :2] - 0.5, 0, 0, False),
        "index.Tensor": (x, [None, ids]),
        "index_put": (x, [order], y),
        "index_select": (x, 1, order),
        "masked_scatter": (x, mask, y),
        "max_pool2d_with_indices_backward": (
            *(pooled, image, [2, 2], [2, 2], [0, 0], [1, 1], False, winners),
        ),
        "native_dropout": (x, 0.5, True),
        "native_group_norm": (image, v, v, 2, 4, 36, 2, 1e-5),
        "native_group_norm_backward": (image, image, *group_stats, v, 2, 4, 36, 2, every),
        "native_layer_norm": (x, [4], v, v, 1e-5),
        "native_layer_norm_backward": (y, x, [4], v[:, None], v[:, None], v, v, every),
        "permute": (image, [2, 0, 3, 1]),
        "pow.Scalar": (2.0, x),
        "randperm": (6,),
        "scalar_tensor": (1.5,),
        "scatter.value": (x, 1, ids, 2.0),
        "scatter_reduce.two": (x, 1, ids, y, "amax"),
        "select_scatter": (x, v, 1, 2),
        "slice_scatter": (x, y[:, :2], 1, 1, 3),
        "split_with_sizes": (x, [1, 3]),
        "upsample_bilinear2d.vec": (image, [9, 8], False, None),
        "upsample_nearest2d.vec": (image, [9, 8], None),
        "where.self": (mask, x, y),
    }


NAMES = sorted(calls(**operands()))
# Only their types can be compared.
UNDEFINED = {"empty.memory_format", "empty_strided", "rand", "randn", "randperm", "native_dropout"}
# Their other results are only for the backward pass, and differ between devices.
FIRST_ONLY = {"_embedding_bag", "_native_batch_norm_legit_no_training"}


def op_named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def run_all(names, given):
    results, table = {}, calls(**given)
    for name in names:
        args = table[name]
        *args, kwargs = args if isinstance(args[-1], dict) else (*args, {})
        found = op_named(name)(*args, **kwargs)
        results[name] = found[0] if name in FIRST_ONLY else found
    return results


def export_and_run(names, folder):
    """By op: the CPU's results, Podling's from the saved files, and the tensors of plain JAX."""
    given = operands()
    examples = {name: torch.ones_like(it) for name, it in given.items()}
    program = torch.export.export(Function(lambda it: run_all(names, it)), (examples,))
    stablehlo.save_as_stablehlo(program, folder)
    module = stablehlo.StableHLOGraphModule.load(folder)
    assert "custom_call" not in module.get_stablehlo_text()
    ours, flat = call(module, given), iter(run_in_jax(folder, *given.values()))
    in_jax = {
        name: [next(flat) for leaf in tree_leaves(it) if torch.is_tensor(leaf)]
        for name, it in ours.items()
    }
    for count in flat:
        in_jax["nonzero"][0] = in_jax["nonzero"][0][:count]
    return {name: (it, ours[name], in_jax[name]) for name, it in run_all(names, given).items()}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    # Beside nonzero, the others would be decomposed.
    groups = ["nonzero"], [it for it in NAMES if it != "nonzero"]
    alone, others = (export_and_run(it, tmp_path_factory.mktemp("core")) for it in groups)
    return alone | others


def test_the_table_has_every_core_op():
    everything = [it[6:] for it in torch._C._dispatch_get_all_op_names() if it[:6] == "aten::"]
    core = {it for it in everything if torch.Tag.core in op_named(it).tags}
    assert len(core) > 180
    assert core - set(NAMES) == set()


@pytest.mark.parametrize("name", NAMES)
def test_op(name, results):
    expected, ours, in_jax = map(tree_leaves, results[name])
    if name.startswith("sym_"):
        assert ours == expected
        return
    expected = list(map(torch.as_tensor, expected))
    for actual in ours, in_jax:
        if name in UNDEFINED:
            assert [(it.shape, it.dtype) for it in actual] == [(e.shape, e.dtype) for e in expected]
        else:
            torch.testing.assert_close(actual, expected)
