"""Kernels for `torch.cond`, `while_loop` and `scan`, whose own would run on the host."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves

from podling.compile.control.body import are_on_device
from podling.compile.control.cond import cond
from podling.compile.control.errors import is_untraceable
from podling.compile.control.scan import scan
from podling.compile.control.while_loop import while_loop
from podling.integrations.import_hooks import on_import
from podling.runtime.devices import is_xla

_AUTOCAST: Any = torch._C._parse_dispatch_key("AutocastXLA")  # the enum lacks this name


def _cond(predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    if not is_xla(predicate):
        return NotImplemented
    return cond(predicate, lambda: if_true(*operands), lambda: if_false(*operands))


def _while_loop(
    condition: Any, body: Any, carry: Sequence[Any], more: Sequence[Any], **options: str
) -> Any:
    written = [int(it) for it in options.get("mutated_arg_indices", "").split(",") if it]
    if not carry or not all(map(is_xla, carry)) or any(it < len(carry) for it in written):
        return NotImplemented
    return tuple(while_loop(lambda *x: condition(*x, *more), lambda *x: body(*x, *more), [*carry]))


def _scan(
    combine: Any, init: Sequence[Any], xs: Sequence[Any], more: Sequence[Any], **_: str
) -> Any:
    if not (init and xs and all(map(is_xla, init))):
        return NotImplemented

    def step(carry: list[Any], row: list[Any]) -> tuple[Any, Any]:
        outputs = combine(*carry, *row, *more)
        return outputs[: len(carry)], outputs[len(carry) :]

    rows = [x.to(init[0].device) for x in xs]  # given only a length, PyTorch makes one on the CPU
    carry, ys = scan("scan", step, list(init), rows, len(xs[0]))
    return *carry, *ys


def _register(name: str, kernel: Any, module: Any) -> None:
    op = getattr(module, name)

    def run(key: DispatchKey, *args: Any, **options: Any) -> Any:
        tensors = [x for x in tree_leaves(args) if is_xla(x)]
        if not are_on_device(tensors):
            return op.py_kernels[key](*args, **options)
        try:
            if (results := kernel(*args, **options)) is not NotImplemented:
                return results
        except RuntimeError as error:
            if not is_untraceable(error):
                raise
            warnings.warn(f"{op.name()} runs on the host, because {error}", stacklevel=2)
        return op.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **options)

    op.fallthrough(_AUTOCAST)
    op.py_impl(DispatchKey.AutogradXLA)(functools.partial(run, DispatchKey.Autograd))
    op.py_impl(DispatchKey.XLA)(functools.partial(run, DispatchKey.CompositeExplicitAutograd))


for _name, _kernel in {"cond": _cond, "while_loop": _while_loop, "scan": _scan}.items():
    on_import(
        f"torch._higher_order_ops.{_name}", functools.partial(_register, f"{_name}_op", _kernel)
    )
