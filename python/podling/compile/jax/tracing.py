"""Traces a user's JAX function once for each signature, with its gradient."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import torch
from jax._src import config

from podling.compile.jax import exporting, linking, targets
from podling.job import stacks
from podling.runtime.devices import require_xla

_MOST_SIGNATURES = 1024
_NARROWED = {torch.int64: torch.int32, torch.uint64: torch.uint32}


def jax_dtype(dtype: torch.dtype) -> Any:
    return jnp.dtype(getattr(jnp, str(dtype).removeprefix("torch.")))


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool


def _key(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | jax.Array):
        return leaf.dtype, leaf.shape, np.asarray(leaf).tobytes()
    return type(leaf), leaf  # 1, 1.0 and True are equal, but trace differently


@dataclass(frozen=True)
class Signature:
    """All that a trace depends on."""

    function: Callable[..., Any]
    tree: Any
    keys: tuple[Any, ...]
    x64: bool
    target: targets.Target
    settings: Any
    leaves: Sequence[Any] = field(compare=False)  # each a static value or an Operand

    @property
    def operands(self) -> list[Operand]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Operand)]

    def types(self) -> list[Any]:
        return [jax.ShapeDtypeStruct(it.shape, jax_dtype(it.dtype)) for it in self.operands]

    def apply(self, *arrays: Any) -> Any:
        given = iter(arrays)
        leaves = [next(given) if isinstance(leaf, Operand) else leaf for leaf in self.leaves]
        args, kwargs = self.tree.unflatten(leaves)
        return self.function(*args, **kwargs)

    def export(self, function: Callable[..., Any], types: Sequence[Any]) -> linking.Function:
        with jax.enable_x64(self.x64):
            return exporting.export(function, types, self.target)


def signature_of(
    op: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Signature, list[torch.Tensor]]:
    """Also the tensors among the arguments, in the types that JAX gives them."""
    while isinstance(function, functools.partial):  # often made anew for each call
        args, kwargs = (*function.args, *args), {**function.keywords, **kwargs}
        function = function.func
    leaves, tree = jax.tree.flatten((tuple(args), dict(kwargs)))
    found = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    require_xla(op, *found)
    x64 = config.enable_x64.value or any(t.dtype in (torch.double, torch.cdouble) for t in found)
    tensors, records = [], torch.is_grad_enabled()
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            tensor = leaf if x64 else leaf.to(_NARROWED.get(leaf.dtype, leaf.dtype))
            tensors.append(tensor)
            leaves[i] = Operand(tuple(leaf.shape), tensor.dtype, records and leaf.requires_grad)
        elif isinstance(leaf, torch.dtype):
            leaves[i] = jax_dtype(leaf)
    keys, settings = tuple(map(_key, leaves)), config.trace_context()
    return Signature(function, tree, keys, x64, targets.current(), settings, leaves), tensors


def _is_inexact(x: Any) -> bool:
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def _key_implementation(x: Any) -> Any:
    """PyTorch has no dtype for a random key, so one crosses to the backward pass as its bits."""
    is_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return jax.random.key_impl(x) if is_key else None


def _type_of(x: Any) -> Any:
    return jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x))


class Traced:
    """`forward` gives the results, then what the backward pass needs. `backward` takes the
    latter, then the gradients of the `inexact` results."""

    _pullback: Any
    tree: Any  # of the results
    inexact: list[int]

    def __init__(self, signature: Signature) -> None:
        self._signature, self._origin = signature, stacks.line()
        self.wanted = [i for i, it in enumerate(signature.operands) if it.needs_gradient]
        self._no_gradient: Exception | None = None
        function = None
        if self.wanted:
            try:
                function = signature.export(self._results_and_residuals, signature.types())
            except Exception as error:  # it matters only if a backward pass comes
                self._no_gradient = error
        function = function or signature.export(self._results, signature.types())
        self.forward = function.define(self._origin)

    def _results(self, *arrays: Any) -> list[Any]:
        results, self.tree = jax.tree.flatten(self._signature.apply(*arrays))
        self.inexact = [i for i, it in enumerate(results) if _is_inexact(it)]
        return results

    def _results_and_residuals(self, *arrays: Any) -> list[Any]:
        def of_wanted(*wanted: Any) -> Any:
            given = dict(zip(self.wanted, wanted, strict=True))
            results = self._results(*(given.get(i, it) for i, it in enumerate(arrays)))
            return [results[i] for i in self.inexact], results

        wanted = (arrays[i] for i in self.wanted)
        inexact, pullback, results = jax.vjp(of_wanted, *wanted, has_aux=True)
        residuals, self._pullback = jax.tree.flatten(pullback)
        self._keys = [_key_implementation(it) for it in residuals]
        pairs = zip(residuals, self._keys, strict=True)
        residuals = [jax.random.key_data(it) if key else it for it, key in pairs]
        self._backward_types = [_type_of(it) for it in (*residuals, *inexact)]
        return [*results, *residuals]

    def _gradients(self, *arrays: Any) -> list[Any]:
        pairs = zip(arrays, self._keys, strict=False)
        residuals = [jax.random.wrap_key_data(it, impl=key) if key else it for it, key in pairs]
        # JAX's gradient of a complex number is the conjugate of PyTorch's.
        incoming = [jnp.conj(it) for it in arrays[len(residuals) :]]
        return [jnp.conj(it) for it in self._pullback.unflatten(residuals)(incoming)]

    @functools.cached_property
    def backward(self) -> int:
        try:
            if self._no_gradient:
                raise self._no_gradient
            function = self._signature.export(self._gradients, self._backward_types)
        except Exception as error:
            raise RuntimeError(
                f"JAX cannot differentiate the function called at {self._origin}: {error}\n"
                "A Pallas kernel needs a jax.custom_vjp, or a torch.autograd.Function around it."
            ) from error
        return function.define(self._origin)


_cached = functools.lru_cache(_MOST_SIGNATURES)(Traced)


def trace(signature: Signature) -> Traced:
    try:
        hash(signature)
    except TypeError:
        return Traced(signature)
    return _cached(signature)


def _pallas_calls(jaxpr: Any) -> Any:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation
        else:
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from _pallas_calls(inner)


def first_kernel(signature: Signature) -> linking.Function:
    """The function's first `pallas_call` alone, without what prepares its operands."""
    with exporting.tracing_for(signature.target), jax.enable_x64(signature.x64):
        jaxpr = jax.make_jaxpr(signature.apply)(*signature.types()).jaxpr
    call = next(_pallas_calls(jaxpr), None)
    if call is None:
        raise ValueError("trace_pallas: the function makes no pallas_call. Use call_jax for it.")
    types = [jax.ShapeDtypeStruct(it.aval.shape, it.aval.dtype) for it in call.invars]
    return signature.export(functools.partial(call.primitive.bind, **call.params), types)
