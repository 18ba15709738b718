"""Usually imported as `xor`."""

from collections.abc import Callable
from typing import Any

from podling.compile.jax import importing
from podling.compile.jax.calling import call


class Op:
    """Calls `opfn` with an `xla_builder.Op` for each tensor, once for each of their shapes."""

    def __init__(self, name: str, opfn: Callable[..., Any]) -> None:
        self._name, self._opfn = name, opfn

    def _lower(self, /, *arrays: Any, **options: Any) -> Any:
        from torch_xla.core._builder_ops import on_arrays

        return on_arrays(self._opfn, **options)(*arrays)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        importing.require(self._name)
        import jax

        from torch_xla.core._builder_bounds import Bounded, narrow

        with jax.enable_x64(True):  # XLA's ops keep 64 bits
            results = call(self._name, self._lower, args, kwargs)
        results = jax.tree.map(narrow, results, is_leaf=lambda it: isinstance(it, Bounded))
        if not isinstance(results, tuple):
            return results
        return results[0] if len(results) == 1 else list(results)


register = Op
