"""`torch.compile` with its default backend, and its tracing and recomputation, on xla."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from podling.compile.dynamo import extract_compiled_graph
from podling.integrations.import_hooks import on_import, patch
from podling.runtime import device_module, rng
from podling.runtime.devices import index_of, is_xla


@patch("torch", "_TorchCompileInductorWrapper.__call__")
def _bypass_inductor(original: Any, backend: Any, module: Any, inputs: Any, **options: Any) -> Any:
    # It generates no code for xla.
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    if any(map(is_xla, tree_leaves(values))):
        return extract_compiled_graph(module, inputs)
    return original(backend, module, inputs, **options)


@patch("torch._subclasses.fake_tensor", "FakeTensor.__new__")
def _add_device_index(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Tracing would take "xla" and "xla:0" for two devices, and refuse to mix their tensors.
    tensor = original(*args, **kwargs)
    if tensor.fake_device.type == "xla":
        tensor.fake_device = torch.device("xla", index_of(tensor.fake_device))
    return tensor


def _run_and_save_rng_state(device: torch.device, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    return device_module.get_rng_state(device), op(*args, **kwargs)


def _run_with_rng_state(
    device: torch.device, state: torch.Tensor, op: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with rng.fork_rng(device):
        device_module.set_rng_state(state, device)
        return op(*args, **kwargs)


def _select(
    on_xla: Callable[..., Any], other: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    devices = [kwargs.get("device"), *(x.device for x in args if is_xla(x))]
    device = next((torch.device(it) for it in devices if it), None)
    if device and device.type == "xla":
        return on_xla(device, *args, **kwargs)
    return other(*args, **kwargs)


def _recompute_random_ops(module: Any) -> None:
    """AOTAutograd repeats a checkpoint's draws with two ops that have a fixed list of devices."""
    key = torch._C.DispatchKey.BackendSelect
    for op, on_xla in (
        (module.run_and_save_rng_state, _run_and_save_rng_state),
        (module.run_with_rng_state, _run_with_rng_state),
    ):
        op.py_impl(key)(functools.partial(_select, on_xla, op.py_kernels.pop(key)))


on_import("torch._prims.rng_prims", _recompute_random_ops)
