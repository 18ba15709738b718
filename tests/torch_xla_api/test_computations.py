"""assume_pure, ops that are written with XLA's builder, and the text of pending work."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_model as xm
import torch_xla.core.xla_op_registry as xor
import torch_xla.utils.utils as xu
from podling import _engine
from support.parity import assert_parity, no_fallback
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.assume_pure import assume_pure

long = pytest.mark.long


def test_a_pure_function_is_traced_once_for_each_form():
    traces = []

    @assume_pure
    def layer(x, weights, scale):
        traces.extend([scale] * x.is_xla)
        return {"out": (x @ weights["w"]).tanh() * scale}

    torch.manual_seed(0)
    for scale in (2, 2, 3, 2):
        x, w = torch.randn(2, 3), torch.randn(3, 3, requires_grad=True)
        assert_parity(layer, x, {"w": w}, scale)
    assert traces == [2, 3]


@long
def test_a_pure_function_draws_anew_and_keeps_no_tensor():
    x, bias = torch.ones(64).to("xla"), torch.zeros(64).to("xla")
    drop, shift = assume_pure(F.dropout), assume_pure(lambda x: x + bias)
    assert drop(x).tolist() != drop(x).tolist()
    assert shift(x).sum().item() == 64
    bias = bias + 1
    assert shift(x).sum().item() == 128


@long
def test_registered_ops():
    pytest.importorskip("jax")

    def slice_and_add(a, b, dimno=0):
        return a.slice_in_dim(start_index=0, limit_index=1, dimno=dimno) + b.slice_in_dim(
            1, 2, dimno
        )

    def doubled_and_summed(count, x):
        one = xb.Op.one(x.builder(), count.shape().dtype)
        state = xb.Op.mkwhile(
            [count, x], lambda i, x: i > i.zeros_like(), lambda i, x: (i - one, x + x)
        )
        x = state.get_tuple_element(1)
        total = x.reduce_all(xb.Op.zero(x.builder()), lambda a, b: a + b)
        sign = (total > total.scalar_like(0)).mkconditional([x], lambda x: x, lambda x: -x)
        row = sign.dynamic_slice([-one, one - one], [1, x.shape().sizes[1]])
        return xb.Op.tuple([row.cast(xb.Type.S64), total])

    x = torch.arange(4.0).view(2, 2).to("xla")
    with no_fallback():
        added = xor.register("slice_and_add", slice_and_add)(x, x, dimno=1)
        row, total = xor.register("loop", doubled_and_summed)(torch.tensor(3).to("xla"), -x)
    assert added.tolist() == [[1], [5]]
    assert (row.tolist(), row.dtype, total.item()) == ([[0, 8]], torch.int64, -48)


def test_the_text_of_pending_work():
    x = torch.ones(3, 7).to("xla")
    torch_xla.sync()
    y, z = x.cos(), x.tanh()
    text = xm.get_stablehlo([y, x])
    assert "stablehlo.cosine" in text
    assert "tanh" not in text
    assert "-> (tensor<3x7xf32>, tensor<3x7xf32>)" in text
    assert "tanh" in xm.get_stablehlo()
    assert _engine.is_pending(z)
    with pytest.raises(TypeError, match="xla tensor"):
        xm.get_stablehlo([torch.ones(1)])


@long
def test_the_bytecode_of_pending_work():
    pytest.importorskip("jax")
    from podling.export import bytecode

    y = torch.ones(3).to("xla").cos()
    assert "stablehlo.cosine" in bytecode.to_text(xm.get_stablehlo_bytecode([y]), False)


def test_a_data_wrapper_is_moved_by_its_tensors():
    class Pair(xu.DataWrapper):
        def __init__(self, a, b):
            self.a, self.b = a, b

        def get_tensors(self):
            return [self.a]

        def from_tensors(self, tensors):
            return Pair(*tensors, self.b)

    given = Pair(torch.ones(1), torch.ones(1))
    (loaded,) = MpDeviceLoader([given], torch_xla.device())
    for pair in loaded, xu.for_each_instance_rewrite(given, torch.is_tensor, lambda x: x.to("xla")):
        assert pair.a.is_xla
        assert pair.b is given.b
