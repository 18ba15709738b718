"""DTensor's `distribute_tensor` and `distribute_module` on an "xla" DeviceMesh, as SPMD marks."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from podling.runtime.devices import is_xla
from podling.spmd import sharding
from podling.spmd.mesh import Mesh


class _Distributed(sharding.XLAShardedTensor):
    mark: tuple[Mesh, list[tuple[int, ...]]]

    def detach(self) -> "_Distributed":
        """nn.Parameter accepts a subclass only if this keeps the type."""
        return _distributed(self.global_tensor.detach(), *self.mark)


def _distributed(tensor: torch.Tensor, mesh: Mesh, spec: list[tuple[int, ...]]) -> _Distributed:
    result: Any = _Distributed(sharding.mark_sharding(tensor, mesh, spec).global_tensor)
    result.mark = mesh, spec
    return result


def mesh_of(op: str, device_mesh: Any) -> Mesh:
    if getattr(device_mesh, "device_type", None) != "xla":
        raise TypeError(f"{op}: expected a DeviceMesh of 'xla' devices, but got {device_mesh!r}.")
    return Mesh(device_mesh.mesh.tolist(), device_mesh.mesh.shape, device_mesh.mesh_dim_names)


def xla_distribute_tensor(
    tensor: torch.Tensor, device_mesh: Any, placements: Sequence[Any] | None = None
) -> sharding.XLAShardedTensor:
    """Move `tensor` to xla and split it. One that is already there is marked in place."""
    mesh = mesh_of("distribute_tensor", device_mesh)
    spec = sharding.spec_of_placements("distribute_tensor", tensor, placements, mesh.mesh_shape)
    if not is_xla(tensor):
        is_leaf = tensor.is_leaf and tensor.requires_grad
        tensor = tensor.detach().to("xla").requires_grad_() if is_leaf else tensor.to("xla")
    return _distributed(tensor, mesh, spec)


def _make_parameters_plain(module: nn.Module) -> None:
    """Optimizers take their foreach and fused forms only for the type Parameter itself."""
    plain: dict[torch.Tensor, nn.Parameter] = {}
    for owner in module.modules():
        for name, param in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(param, _Distributed):
                if param not in plain:
                    plain[param] = nn.Parameter(param.global_tensor.detach(), param.requires_grad)
                    sharding.mark_sharding(plain[param], *param.mark)
                owner.register_parameter(name, plain[param])


def _call(hook: Callable[..., Any], module: nn.Module, value: Any, device_mesh: Any) -> Any:
    # PyTorch still accepts the older form, without the module.
    takes_module = len(inspect.signature(hook).parameters) != 2
    return hook(module, value, device_mesh) if takes_module else hook(value, device_mesh)


def xla_distribute_module(
    module: nn.Module,
    device_mesh: Any = None,
    partition_fn: Callable[[str, nn.Module, Any], None] | None = None,
    input_fn: Callable[..., Any] | None = None,
    output_fn: Callable[..., Any] | None = None,
) -> nn.Module:
    """Move `module` to xla. What `partition_fn` does not split is replicated."""
    if device_mesh is not None:
        mesh_of("distribute_module", device_mesh)
    module.to("xla")
    if partition_fn is not None:
        for name, submodule in list(module.named_modules()):
            partition_fn(name, submodule, device_mesh)
        _make_parameters_plain(module)
    if input_fn is not None:
        module.register_forward_pre_hook(lambda it, x: _call(input_fn, it, x, device_mesh))
    if output_fn is not None:
        module.register_forward_hook(lambda it, _, y: _call(output_fn, it, y, device_mesh))
    return module
