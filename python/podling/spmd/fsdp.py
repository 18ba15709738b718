"""Fully sharded data parallelism as SPMD marks. XLA adds the gathers and the scatters."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from podling import _engine
from podling.runtime.devices import is_xla
from podling.spmd import sharding
from podling.spmd.mesh import Mesh, get_global_mesh

_AXIS = "fsdp"


def _parameter_spec(shape: torch.Size, parts: int, is_table: bool) -> tuple[str | None, ...]:
    """The largest dimension that divides. With none, the largest, unless it is a mere vector."""
    if is_table and shape[-1] % parts == 0:  # only the rows that are looked up then move
        return None, _AXIS
    divisible = [dim for dim, size in enumerate(shape) if size % parts == 0]
    padded = range(len(shape) if len(shape) > 1 else 0)
    chosen = max(divisible or padded, key=lambda dim: shape[dim], default=None)
    return tuple(_AXIS if dim == chosen else None for dim in range(len(shape)))


def _shard_batch(mesh: Mesh, axes: tuple[str, ...], _module: Any, _args: Any, output: Any) -> None:
    """A forward hook. It marks the first output with a batch dimension: a loss may come before."""
    first = next((t for t in tree_leaves(output) if is_xla(t) and t.dim() > 0), None)
    if first is not None:
        sharding.mark_sharding(first, mesh, (axes, *[None] * (first.dim() - 1)))


class Wrapper(nn.Module):
    """Wraps its first child, whose attributes and items it passes on."""

    @property
    def module(self) -> Any:
        return next(self.children())

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or not vars(self).get("_modules"):
                raise
            return getattr(self.module, name)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]


class SpmdFullyShardedDataParallel(Wrapper):
    """Splits each parameter, and the first dimension of the output, over the mesh axis "fsdp".
    A parameter that is already marked keeps its sharding."""

    def __init__(
        self,
        module: nn.Module,
        *,
        mesh: Mesh | None = None,
        shard_output: Callable[[Any, Mesh], None] | None = None,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        extra_data_axis: str | None = None,
    ) -> None:
        super().__init__()
        mesh = mesh or get_global_mesh()
        data_axes = (_AXIS,) if extra_data_axis is None else (extra_data_axis, _AXIS)
        if mesh is None or not set(data_axes) <= set(mesh.axis_names or ()):
            raise ValueError(
                f"SpmdFullyShardedDataParallel: expected a mesh with the axes {data_axes}, as an "
                f"argument or from set_global_mesh, but got {mesh}."
            )
        self._orig_module = module = module.to("xla")
        self._mesh, self._data_axes, self._shard_output = mesh, data_axes, shard_output
        if auto_wrap_policy is not None:
            wrap = auto_wrapper_callable or SpmdFullyShardedDataParallel
            options: dict[str, Any] = {"mesh": mesh, "shard_output": shard_output}
            if extra_data_axis is not None:
                options["extra_data_axis"] = extra_data_axis
            kind = SpmdFullyShardedDataParallel
            wrap_children(module, kind, auto_wrap_policy, lambda child: wrap(child, **options))
        tables = {it.weight for it in module.modules() if isinstance(it, nn.Embedding)}
        for param in module.parameters():
            if _engine.sharding_of(param) is None:
                spec = _parameter_spec(param.shape, mesh.shape()[_AXIS], param in tables)
                sharding.mark_sharding(param, mesh, spec)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self._orig_module(*args, **kwargs)
        if self._shard_output is not None:
            self._shard_output(output, self._mesh)
        else:
            _shard_batch(self._mesh, self._data_axes, self._orig_module, args, output)
        return output


def dissolve(module: nn.Module) -> nn.Module:
    """The model with its own classes and parameter names again. Its parameters stay split, and
    hooks split the outputs, as a wrapper without `shard_output` does."""
    if isinstance(module, SpmdFullyShardedDataParallel):
        hook = functools.partial(_shard_batch, module._mesh, module._data_axes)
        module = module.module
        module.register_forward_hook(hook)
    for name, child in list(module.named_children()):
        setattr(module, name, dissolve(child))
    return module


def _unwrapped_count(module: nn.Module, kind: type) -> int:
    own = sum(param.numel() for param in module.parameters(recurse=False))
    return own + sum(
        _unwrapped_count(m, kind) for m in module.children() if not isinstance(m, kind)
    )


def wrap_children(
    module: nn.Module,
    kind: type,
    policy: Callable[..., bool],
    wrap: Callable[[nn.Module], nn.Module],
) -> None:
    """From the inside out. Wrappers of that `kind` stay as they are."""
    if not policy(module=module, recurse=True, unwrapped_params=_unwrapped_count(module, kind)):
        return
    for name, child in list(module.named_children()):
        if isinstance(child, kind):
            continue
        wrap_children(child, kind, policy, wrap)
        if policy(module=child, recurse=False, unwrapped_params=_unwrapped_count(child, kind)):
            setattr(module, name, wrap(child))
