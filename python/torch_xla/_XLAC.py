"""The few calls into torch_xla's extension that programs outside it make."""

from collections.abc import Sequence
from typing import Any

import torch

from podling import _engine
from podling.compile.jax import calling
from podling.diagnostics import saved_programs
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


def _xla_mark_sharding(tensor: torch.Tensor, op_sharding: _engine.Sharding) -> None:
    """Takes the result of `Mesh.get_op_sharding`. That of an empty spec replicates any tensor."""
    plain, rank = sharding.unwrap("_xla_mark_sharding", tensor), len(op_sharding.axes)
    if rank == plain.dim():
        sharding.set_mark(plain, op_sharding)
    elif rank == 0:
        sharding.clear_sharding(plain)
    else:
        raise ValueError(
            f"_xla_mark_sharding: the spec has {rank} entries, but the tensor has shape "
            f"{list(plain.shape)}."
        )


def _xla_tensors_from_aten(
    tensors: Sequence[torch.Tensor],
    devices: Sequence[str],
    shardings: Sequence[sharding.ShardingSpec | None] | None = None,
) -> list[torch.Tensor]:
    """`shardings` are results of `ShardingSpec.xla_spec`."""
    given = zip(tensors, devices, shardings or [None] * len(tensors), strict=True)
    return [spec.send(t) if spec else t.to(device) for t, device, spec in given]


def _get_xla_tensors_text(tensors: Sequence[torch.Tensor]) -> str:
    """The StableHLO that would compute them."""
    from podling.export import pending

    return pending.program(tensors)


def _get_xla_tensors_hlo(tensors: Sequence[torch.Tensor]) -> str:
    return str(saved_programs.to_hlo(_get_xla_tensors_text(tensors)).as_hlo_text())


def _get_xla_tensors_dot(tensors: Sequence[torch.Tensor]) -> str:
    return str(saved_programs.to_hlo(_get_xla_tensors_text(tensors)).as_hlo_dot_graph())


def _xla_set_use_full_mat_mul_precision(use_full_mat_mul_precision: bool = True) -> None:
    torch.set_float32_matmul_precision("highest" if use_full_mat_mul_precision else "medium")


def __getattr__(name: str) -> Any:
    raise AttributeError(
        f"torch_xla._XLAC has no {name!r}: it stands in for the private extension of PyTorch/XLA. "
        "Podling's docs/reference/torch-xla.md says what is left out. To see a program's text, "
        "set XLA_SAVE_TENSORS_FILE."
    )
