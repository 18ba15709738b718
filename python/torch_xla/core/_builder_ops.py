"""XLA's builder, as the functions of `jax.lax` that have its semantics."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

from torch_xla.core import _builder_bounds as bounds
from torch_xla.core import _builder_primitives as primitives
from torch_xla.core import xla_op_registry

Ints = Sequence[int]
Computation = Callable[..., Any]


class Type:
    F16, BF16, F32, F64, C64, C128, PRED = "f16", "bf16", "f32", "f64", "c64", "c128", "pred"
    S8, S16, S32, S64, U8, U16, U32, U64 = "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64"


_KINDS = {"f": "float", "bf": "bfloat", "c": "complex", "s": "int", "u": "uint", "pred": "bool"}
# JAX and PyTorch have the same names.
_DTYPES = {
    it: _KINDS[kind := it.rstrip("0123456789")] + it.removeprefix(kind)
    for it in [value for name, value in vars(Type).items() if name.isupper()]
}
_TYPES = {dtype: it for it, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class Shape:
    dtype: str = ""
    sizes: tuple[int, ...] = ()
    parts: tuple["Shape", ...] | None = None
    dynamic_dimensions: tuple[bool, ...] | None = None

    @classmethod
    def create(cls, dtype: str, sizes: Ints, dynamic_dimensions: Any = None) -> "Shape":
        if any(dynamic_dimensions or ()):
            raise NotImplementedError("mkshape: sizes are fixed. Pad to the bound, and use a mask.")
        return cls(dtype, tuple(sizes))

    @property
    def shape(self) -> Any:
        if self.parts is not None:
            return [it.shape for it in self.parts]
        return {"type": self.dtype, "sizes": self.sizes}

    def is_dynamic(self) -> bool:
        return self.dynamic_dimensions is not None

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def as_scalar(self) -> "Shape":
        return Shape(self.dtype)

    def is_tuple(self) -> bool:
        return self.parts is not None

    def tuple_size(self) -> int:
        return len(self.parts or ())

    def tuple_shape(self, index: int) -> "Shape":
        return (self.parts or ())[index]


mkshape = Shape.create


def tensor_shape(tensor: Any, device: str = "") -> Any:
    if isinstance(tensor, list | tuple):
        return list(map(tensor_shape, tensor))
    return mkshape(Op.from_torch_type(tensor.dtype), tensor.shape)


def _type(shape: Shape) -> Any:
    if shape.parts is not None:
        return tuple(map(_type, shape.parts))
    return jax.ShapeDtypeStruct(shape.sizes, _DTYPES[shape.dtype])


def _arrays(it: Any) -> Any:
    if isinstance(it, Op):
        return it.op
    if callable(it):
        return _computation(it)
    return tuple(map(_arrays, it)) if isinstance(it, list | tuple) else it


def on_arrays(function: Computation, /, **options: Any) -> Computation:
    return lambda *arrays: _arrays(function(*map(Op, arrays), **options))


def _computation(function: Computation) -> Computation:
    """A function gets the parts of a lone tuple, unless create_computation has made it."""

    def run(*arrays: Any) -> Any:
        spreads = len(arrays) == 1 and isinstance(arrays[0], tuple)
        spreads &= not isinstance(function, _Whole)
        return on_arrays(function)(*(arrays[0] if spreads else arrays))

    return run


class _Whole(functools.partial[Any]):
    shapes: Sequence[Shape]


def create_computation(name: str, fn: Computation, shapes: Any, **kwargs: Any) -> Computation:
    computation = _Whole(fn, **kwargs)
    computation.shapes = shapes
    return computation


def get_computation_hlo(computation: _Whole) -> str:
    with jax.enable_x64(True):
        function = jax.jit(on_arrays(computation), keep_unused=True)
        return str(function.lower(*map(_type, computation.shapes)).as_text("hlo"))


def xla_computation_as_func(computation: Computation, name: str | None = None) -> Computation:
    """A function from a list of tensors to a list."""
    op = xla_op_registry.register(name or "computation", computation)
    return lambda input_tensors: jax.tree.leaves(op(*input_tensors))


class _Builder:
    """Notes the ops on its parameters, to run when the computation is called."""

    def __init__(self, name: str) -> None:
        self.shapes: dict[int, Shape] = {}
        self.steps: list[tuple[_Noted, Computation, list[_Noted]]] = []


@dataclass(eq=False)
class _Noted:
    builder: _Builder
    type: Any
    parameter: int | None = None


create_builder = _Builder


def mkparam(builder: _Builder, param_no: int, shape: Shape) -> "Op":
    builder.shapes[param_no] = shape
    return Op(_Noted(builder, _type(shape), param_no))


def _noting(method: Computation) -> Computation:
    """The method, also for ops that descend from `mkparam` and so have no arrays yet."""

    def is_noted(it: Any) -> bool:
        return isinstance(it, Op) and isinstance(it.op, _Noted)

    def run(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        operands = [it.op for it in leaves if is_noted(it)]

        def step(*arrays: Any) -> Any:
            given = map(Op, arrays)
            filled = [next(given) if is_noted(it) else it for it in leaves]
            args, kwargs = jax.tree.unflatten(tree, filled)
            return method(*args, **kwargs).op

        with jax.enable_x64(True):
            if not operands:
                return method(*args, **kwargs)
            builder = operands[0].builder
            result = _Noted(builder, jax.eval_shape(step, *(it.type for it in operands)))
        builder.steps.append((result, step, operands))
        return Op(result)

    return run


def _bounding(name: str, method: Computation) -> Computation:
    """The method, also for ops that descend from `set_dimension_size`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        ops = [it for it in leaves if isinstance(it, Op)]
        sizes = {dim: size for it in ops for dim, size in bounds.parts(it.op)[1].items()}
        if not sizes or name in bounds.AWARE:
            return method(*args, **kwargs)
        if name not in bounds.ELEMENTWISE:
            raise NotImplementedError(
                f"Op.{name}: only element-wise ops and reductions can follow set_dimension_size. "
                "Set the size after this op."
            )
        plain = [Op(bounds.parts(it.op)[0]) if isinstance(it, Op) else it for it in leaves]
        args, kwargs = jax.tree.unflatten(tree, plain)
        return Op(bounds.Bounded(method(*args, **kwargs).op, sizes))

    return run


def _method(function: Any) -> Callable[..., "Op"]:
    """`function` takes the array, then the method's arguments with arrays for their ops."""

    def method(*args: Any, **kwargs: Any) -> "Op":
        return Op(function(*_arrays(args), **{key: _arrays(it) for key, it in kwargs.items()}))

    return method


class Op:
    """An array, or a tuple of those."""

    def __init__(self, op: Any) -> None:
        self.op = op

    def shape(self) -> Shape:
        if isinstance(self.op, _Noted):
            return Op(self.op.type).shape()
        if isinstance(self.op, tuple):
            return Shape(parts=tuple(Op(it).shape() for it in self.op))
        array, sizes = bounds.parts(self.op)
        dynamic = tuple(dim in sizes for dim in range(array.ndim)) if sizes else None
        return Shape(_TYPES[array.dtype.name], array.shape, dynamic_dimensions=dynamic)

    def builder(self) -> _Builder | None:
        return self.op.builder if isinstance(self.op, _Noted) else None

    def build(self, name: str) -> Computation:
        """The computation from its builder's parameters to this op."""
        builder = self.builder()
        if builder is None or sorted(builder.shapes) != list(range(len(builder.shapes))):
            raise RuntimeError(f"{name}: expected an op that comes from mkparam, numbered from 0.")
        steps = list(builder.steps)

        def run(*parameters: Op) -> Op:
            arrays: dict[_Noted, Any] = {}

            def array(it: _Noted) -> Any:
                return arrays[it] if it.parameter is None else parameters[it.parameter].op

            for result, step, operands in steps:
                arrays[result] = step(*map(array, operands))
            return Op(array(self.op))

        return create_computation(name, run, [it for _, it in sorted(builder.shapes.items())])

    @staticmethod
    def wrap_function(fn: Computation) -> Computation:
        """`fn` gets the parts of a lone tuple, and may return a list."""

        def run(*ops: Op, **kwargs: Any) -> Op:
            if len(ops) == 1 and (count := ops[0].shape().tuple_size()):
                ops = tuple(map(ops[0].get_tuple_element, range(count)))
            result = fn(*ops, **kwargs)
            return result if isinstance(result, Op) else Op.tuple(result)

        return run

    @staticmethod
    def make_computation(
        name: str, computation: Computation, args_or_shapes: Sequence[Any], **kwargs: Any
    ) -> Computation:
        if isinstance(computation, _Whole):
            return computation
        shapes = [it.shape() if isinstance(it, Op) else it for it in args_or_shapes]
        return create_computation(name, Op.wrap_function(computation), shapes, **kwargs)

    __add__, __sub__, __mul__, __truediv__, __mod__, __pow__ = map(
        _method, (lax.add, lax.sub, lax.mul, lax.div, lax.rem, operator.pow)
    )
    __and__, __or__, __xor__, __not__, __neg__, __matmul__ = map(
        _method, (operator.and_, operator.or_, operator.xor, operator.inv, lax.neg, lax.dot)
    )
    __lt__, __le__, __gt__, __ge__ = map(_method, (lax.lt, lax.le, lax.gt, lax.ge))
    __eq__, __ne__ = map(_method, (lax.eq, lax.ne))  # type: ignore[assignment]
    __lshift__, __rshift__ = map(_method, (lax.shift_left, operator.rshift))
    sin, cos, tan, sinh, cosh, tanh, asin, acos, atan = map(
        _method,
        (lax.sin, lax.cos, lax.tan, lax.sinh, lax.cosh, lax.tanh, lax.asin, lax.acos, lax.atan),
    )
    exp, expm1, log, log1p, sqrt, rsqrt, ceil, floor = map(
        _method, (lax.exp, lax.expm1, lax.log, lax.log1p, lax.sqrt, lax.rsqrt, lax.ceil, lax.floor)
    )
    erf, erfc, erfinf, real, imag, conj, clz = map(
        _method, (lax.erf, lax.erfc, lax.erf_inv, jnp.real, jnp.imag, jnp.conj, lax.clz)
    )
    atan2 = _method(lambda x, other: lax.atan2(x, other))
    max = _method(lambda x, other: lax.max(x, other))
    min = _method(lambda x, other: lax.min(x, other))
    clamp = _method(lambda x, min_value, max_value: lax.clamp(min_value, x, max_value))
    select = _method(lambda x, true_value, false_value: lax.select(x, true_value, false_value))
    cast = _method(lambda x, to_type: x.astype(_DTYPES[to_type]))
    bitcast = _method(lambda x, to_type: lax.bitcast_convert_type(x, _DTYPES[to_type]))
    scalar_like = _method(lambda x, value: jnp.full_like(x, value))
    zeros_like, ones_like = map(_method, (jnp.zeros_like, jnp.ones_like))

    reshape = _method(lambda x, sizes, dimensions=None: lax.reshape(x, sizes, dimensions))
    broadcast, transpose, rev = map(_method, (lax.broadcast, lax.transpose, lax.rev))
    broadcast_in_dim = _method(
        lambda x, sizes, dimensions: lax.broadcast_in_dim(x, sizes, dimensions)
    )
    slice = _method(lax.slice)
    slice_in_dim = _method(
        lambda x, start_index, limit_index, dimno, stride=1: lax.slice_in_dim(
            x, start_index, limit_index, stride, dimno
        )
    )
    # XLA clamps a negative start, where JAX would count it from the end.
    dynamic_slice, dynamic_update_slice = (
        _method(functools.partial(it, allow_negative_indices=False))
        for it in (lax.dynamic_slice, lax.dynamic_update_slice)
    )
    pad = _method(lambda x, value, config: lax.pad(x, value, config))
    get_dimension_size, set_dimension_size = map(_method, (bounds.get_size, bounds.set_size))
    get_tuple_element = _method(lambda x, index: x[index])
    dynamic_reshape = _method(lambda x, sizes: x.reshape(sizes))

    gather, scatter = map(_method, (primitives.gather, primitives.scatter))
    conv, max_pool = map(_method, (primitives.conv, primitives.max_pool))
    conv_general = _method(primitives.conv_general)
    conv_general_dilated = _method(primitives.conv_general_dilated)
    conv_with_general_dimensions = _method(primitives.conv_with_general_dimensions)
    conv_with_general_padding = _method(primitives.conv_with_general_padding)
    select_and_scatter = _method(primitives.select_and_scatter)
    select_and_scatter_with_general_padding = select_and_scatter
    triangualr_solve = _method(primitives.triangular_solve)  # sic
    sort, map = (staticmethod(_method(it)) for it in (primitives.sort, primitives.map_elements))

    def reduce(self, init_value: "Op", computation: Computation, dimensions: Ints) -> "Op":
        return Op(bounds.reduce(self.op, init_value.op, _computation(computation), dimensions))

    def reduce_all(self, init_value: "Op", computation: Computation) -> "Op":
        return self.reduce(init_value, computation, range(self.shape().rank))

    def reduce_window(
        self,
        init_value: "Op",
        computation: Computation,
        window_dimensions: Ints,
        window_strides: Ints,
        padding: str = "valid",
    ) -> "Op":
        window = window_dimensions, window_strides, padding.upper()
        return Op(lax.reduce_window(self.op, init_value.op, _computation(computation), *window))

    def conditional(
        self,
        true_operand: "Op",
        false_operand: "Op",
        true_computation: Computation,
        false_computation: Computation,
    ) -> "Op":
        if_true = functools.partial(_computation(true_computation), true_operand.op)
        if_false = functools.partial(_computation(false_computation), false_operand.op)
        return Op(lax.cond(self.op, if_true, if_false))

    def mkconditional(
        self, ops: Sequence["Op"], true_fn: Computation, false_fn: Computation, **kwargs: Any
    ) -> "Op":
        return self.conditional(Op.tuple(ops), Op.tuple(ops), true_fn, false_fn)

    def while_loop(self, condition_computation: Computation, body_computation: Computation) -> "Op":
        test, step = map(_computation, (condition_computation, body_computation))
        return Op(lax.while_loop(test, step, self.op))

    @staticmethod
    def mkwhile(
        ops: Sequence["Op"], condition_fn: Computation, body_fn: Computation, **kwargs: Any
    ) -> "Op":
        return Op.tuple(ops).while_loop(condition_fn, body_fn)

    @staticmethod
    def tuple(ops: Sequence["Op"], builder: Any = None) -> "Op":
        return Op(_arrays(ops))

    @staticmethod
    def concat_in_dim(ops: Sequence["Op"], dimension: int, builder: Any = None) -> "Op":
        return Op(lax.concatenate(_arrays(ops), dimension))

    @staticmethod
    def call(computation: Computation, ops: Sequence["Op"], builder: Any = None) -> "Op":
        return Op(_computation(computation)(*_arrays(ops)))

    @staticmethod
    def constant(builder: Any, value: torch.Tensor) -> "Op":
        return Op.scalar(builder, value.tolist(), Op.from_torch_type(value.dtype))

    @staticmethod
    def scalar(builder: Any, value: Any, dtype: str | None = None) -> "Op":
        return Op(jnp.array(value, _DTYPES[dtype or Type.F32]))

    @staticmethod
    def zero(builder: Any, dtype: str | None = None) -> "Op":
        return Op.scalar(builder, 0, dtype)

    @staticmethod
    def one(builder: Any, dtype: str | None = None) -> "Op":
        return Op.scalar(builder, 1, dtype)

    @staticmethod
    def iota(builder: Any, shape: Shape, iota_dimension: int) -> "Op":
        return Op(lax.broadcasted_iota(_DTYPES[shape.dtype], shape.sizes, iota_dimension))

    @staticmethod
    def to_torch_type(dtype: str | None) -> Any:
        return getattr(torch, _DTYPES[dtype or Type.F32])

    @staticmethod
    def from_torch_type(dtype: torch.dtype) -> str:
        return _TYPES[str(dtype).removeprefix("torch.")]


_MAKE_NO_OP = {"__init__", "build", "builder", "make_computation", "shape", "wrap_function"}
for _name, _member in list(vars(Op).items()):
    if callable(_member) and _name not in _MAKE_NO_OP:
        _noted = _noting(_bounding(_name, _member))
        setattr(Op, _name, staticmethod(_noted) if isinstance(_member, staticmethod) else _noted)
