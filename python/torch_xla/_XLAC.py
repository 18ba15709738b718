"""The few calls into torch_xla's extension that programs outside it make."""

from collections.abc import Sequence
from typing import Any

import torch

from podling import _engine
from podling.compile.jax import calling
from podling.runtime import devices, metrics
from podling.spmd import sharding

_xla_metrics_report = metrics.metrics_report
_xla_tpu_custom_call = calling.call_payload


def _xla_get_tensor_id(tensor: torch.Tensor) -> int:
    """Equal for live tensors that share memory, which is how Transformers finds tied weights."""
    devices.require_xla("_xla_get_tensor_id", tensor)
    return tensor.untyped_storage()._cdata


def _xla_get_default_device() -> str:
    return str(devices.device())


def _xla_sync_multi(
    tensors: Sequence[torch.Tensor],
    devices: Sequence[str] = (),
    wait: bool = True,
    sync_xla_data: bool = True,
) -> None:
    """Compute `tensors`, and with them all else that is recorded."""
    _engine.flush()
    if wait:
        _engine.wait()


def _get_xla_sharding_spec(tensor: torch.Tensor) -> str:
    """As XLA prints it; empty without SPMD."""
    devices.require_xla("_get_xla_sharding_spec", tensor)
    is_spmd = _engine.mode() == _engine.Mode.SPMD
    return sharding.XLAShardedTensor(tensor).sharding_spec if is_spmd else ""


def _xla_set_use_full_mat_mul_precision(use_full_mat_mul_precision: bool = True) -> None:
    torch.set_float32_matmul_precision("highest" if use_full_mat_mul_precision else "medium")


def __getattr__(name: str) -> Any:
    raise AttributeError(
        f"torch_xla._XLAC has no {name!r}: it stands in for the private extension of PyTorch/XLA. "
        "Podling's docs/reference/torch-xla.md lists the public names. To see a program's text, "
        "set XLA_SAVE_TENSORS_FILE."
    )
