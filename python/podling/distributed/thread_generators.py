"""Gives replicas that are threads of one process a default CPU generator each.

With the one that PyTorch has, they would draw in turns, and get different weights from one seed.
"""

import functools
import threading
import warnings
from typing import Any

import torch

_shared = torch.default_generator


class _Own(threading.local):
    generator = _shared


_own = _Own()


class _Current:
    def __getattr__(self, name: str) -> Any:
        return getattr(_own.generator, name)


def _draw(kernel: Any, position: int, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if position < len(args):
        args = (*args[:position], args[position] or _own.generator, *args[position + 1 :])
    else:
        kwargs["generator"] = kwargs.get("generator") or _own.generator
    return kernel.call_boxed(keys, *args, **kwargs)


@functools.cache  # which keeps the kernels registered
def install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    on_cpu = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    for schema in torch._C._jit_get_all_schemas():
        names = [argument.name for argument in schema.arguments]
        op = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if op in on_cpu and op.startswith("aten::") and "generator" in names:
            kernel = torch.library.get_kernel(op, "CPU")
            draw = functools.partial(_draw, kernel, names.index("generator"))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a kernel is replaced
                library.impl(op, draw, "CPU", with_keyset=True)

    torch.random.default_generator = _Current()  # type: ignore[attr-defined, assignment]
    lookup = torch.__getattr__  # type: ignore[attr-defined]
    del torch.default_generator
    torch.__getattr__ = lambda name: (  # type: ignore[attr-defined, method-assign]
        _own.generator if name == "default_generator" else lookup(name)
    )
    return library


def clones(count: int) -> list[torch.Generator]:
    """Each replica goes on from where the process stands, as a fork would. They are taken before
    any replica runs, because one that seeds itself seeds the shared generator too."""
    return [_shared.clone_state() for _ in range(count)]


def use(generator: torch.Generator) -> None:
    """On a replica's thread."""
    _own.generator = generator


def seed_other_threads(seed: int) -> None:
    """Those of loaders, which have no generator of their own."""
    if _own.generator is not _shared:
        _shared.manual_seed(seed)
