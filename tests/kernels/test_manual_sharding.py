"""Each of four devices computes on its own shard."""

import pytest
import torch

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from support.jobs import Job
from support.kernel_checks import either, plain_attention, randn
from support.parity import assert_parity, compiled_modules
from torch_xla.core.xla_builder import call_jax
from torch_xla.experimental.custom_kernel import flash_attention

four = Job(__file__, "spmd", 4)


def square(order=range(4)):
    xr.use_spmd()
    mesh = xs.Mesh(list(order), (2, 2), ("x", "y"))
    xs.set_global_mesh(mesh)
    return mesh


def on_shards(function, x, spec):
    local = function(xs.enable_manual_sharding(x, spec).global_tensor)
    return xs.disable_manual_sharding(local, spec, x.shape).global_tensor


def by_tiles(function, x, rows, columns):
    bands = [[function(tile) for tile in band.chunk(columns, 1)] for band in x.chunk(rows)]
    return torch.cat([torch.cat(band, 1) for band in bands])


def centre(x):
    return (x - x.mean()).cumsum(0) * 2


@four
def test_ops_and_gradients_see_one_shard():
    square([2, 0, 3, 1])
    for spec, tiles in [
        (("x", "y"), (2, 2)),
        ((("y", "x"), None), (4, 1)),
        ((None, "y"), (1, 2)),
        ((None, None), (1, 1)),
    ]:
        function = either(
            lambda x, spec=spec: on_shards(centre, x, spec),
            lambda x, tiles=tiles: by_tiles(centre, x, *tiles),
        )
        assert_parity(function, randn(8, 6))


@four
def test_a_replicated_weight_gets_the_sum_of_the_devices_gradients():
    square()

    def on_device(x, weight):
        rows, columns = xs.enable_manual_sharding(x, ("x", None)), (None, "y")
        product = rows @ xs.enable_manual_sharding(weight, columns)
        return xs.disable_manual_sharding(product, ("x", "y"), (8, 4)).global_tensor

    assert_parity(either(on_device, torch.matmul), randn(8, 6), randn(6, 4))


@four
def test_a_pallas_kernel_on_each_shard_in_one_program():
    import jax
    from jax.experimental import pallas as pl

    def kernel(x, y):
        y[...] = x[...] - x[...].mean()

    def launch(x):
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    def centred(x):
        return x - x.mean()

    square()
    function = jax.custom_vjp(launch)
    function.defvjp(lambda x: (launch(x), None), lambda _, grad: (launch(grad),))
    x = randn(16, 256)
    moved = x.detach().to("xla").requires_grad_()
    with compiled_modules() as modules:
        y = on_shards(lambda it: call_jax(function, (it,)), moved, ("x", "y"))
        y.square().sum().backward()
        torch_xla.sync(wait=True)
    assert len(modules) == 1
    expected = by_tiles(centred, x, 2, 2)
    torch.testing.assert_close(y.cpu(), expected)
    torch.testing.assert_close(moved.grad.cpu(), 2 * expected)
    assert xs.XLAShardedTensor(y).sharding_spec == "{devices=[2,2]0,1,2,3}"


@four
def test_a_jax_function_is_split_like_any_op():
    x = torch.randn(8, 6)
    moved = xs.mark_sharding(x.to("xla"), square(), ("x", "y"))
    y = call_jax(lambda x: x - x.mean(), (moved,))
    torch.testing.assert_close(y.cpu(), x - x.mean())
    assert xs.XLAShardedTensor(y).sharding_spec == moved.sharding_spec


@four
def test_flash_attention_with_a_partition_spec():
    square()
    spec = ("x", "y", None, None)
    function = either(lambda *it: flash_attention(*it, partition_spec=spec), plain_attention)
    assert_parity(function, *(randn(2, 2, 6, 4) for _ in range(3)))


@four
def test_shard_as():
    mesh, grid = square(), torch.arange(24.0).view(4, 6)
    marked = xs.mark_sharding(grid.to("xla"), mesh, ("y", None))
    plain = torch.full((4, 6), 2, device="xla")
    first, second = xs.shard_as({"a": plain, "b": None}, {"a": marked, "b": None})
    torch_xla.sync()
    assert xs.XLAShardedTensor(first["a"]).sharding_spec == marked.sharding_spec
    assert torch.equal(first["a"].cpu(), plain.cpu())
    assert torch.equal(second["a"].cpu(), grid)


@four
def test_bad_calls():
    square()
    x = torch.ones(3, 4, device="xla")
    with pytest.raises(ValueError, match=r"splits the shape \[3, 4\] into \[2, 1\] parts"):
        xs.enable_manual_sharding(x, ("x", None))
    with pytest.raises(ValueError, match="has 1 entries"):
        xs.enable_manual_sharding(x, ("x",))
    with pytest.raises(ValueError, match=r"a tensor of \[3, 4\], but full_shape is \[3, 2\]"):
        xs.disable_manual_sharding(xs.enable_manual_sharding(x, (None, "x")), (None, "x"), (3, 2))
    xs.set_global_mesh(None)
    with pytest.raises(ValueError, match="there is no mesh"):
        xs.enable_manual_sharding(x, (None, None))
