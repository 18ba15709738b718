"""Functions and modules whose Python runs once for each form of their arguments."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.func import functional_call

from podling.compile.control import pure
from podling.compile.jax.calling import call_jax
from podling.runtime import rng

Function = Callable[..., Any]


def assume_pure(fn: Function, *, add_rng_seed_argument: bool = False) -> Function:
    """Promise that `fn` depends only on its arguments, to which `rng_seed` can be added."""
    traced = pure.assume_pure(fn)

    @functools.wraps(fn)
    def seeded(*args: Any, rng_seed: int | None = None, **kwargs: Any) -> Any:
        if rng_seed is None:
            raise AssertionError("assume_pure: add_rng_seed_argument needs the keyword rng_seed.")
        with rng.fork_rng():
            rng.set_rng_state(rng_seed)
            return traced(*args, **kwargs)

    return seeded if add_rng_seed_argument else traced


def assume_pure_torch(func: Function, use_cache: bool = False) -> Function:
    return pure.assume_pure(func)


def j2t_autograd(fn: Function) -> Function:
    """A JAX function as one of tensors, with its gradient."""
    return functools.wraps(fn)(lambda *args, **kwargs: call_jax(fn, args, kwargs))


class PureModule(nn.Module):
    """`assume_pure` for a module, whose parameters and buffers count as arguments."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self._traced: Function | None = None

    def _call(self, state: Any, modes: str, args: Any, kwargs: Any) -> Any:
        return functional_call(self._module, state, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._traced = self._traced or pure.assume_pure(self._call)
        state = dict(self._module.named_parameters()) | dict(self._module.named_buffers())
        modes = str([it.training for it in self._module.modules()])  # each is another trace
        return self._traced(state, modes, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_traced": None}  # a copy must call its own module
