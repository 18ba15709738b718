"""Every environment variable that Podling reads. docs/reference/configuration.md describes each."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

VARIABLES = (
    # The runtime
    "CPU_NUM_DEVICES",
    "MALLOC_MMAP_THRESHOLD_",
    "MALLOC_TRIM_THRESHOLD_",
    "PJRT_ALLOCATOR_CUDA_ASYNC",
    "PJRT_ALLOCATOR_FRACTION",
    "PJRT_ALLOCATOR_PREALLOCATE",
    "PJRT_DEVICE",
    "PJRT_LIBRARY_PATH",
    "PODLING_DEVICES_PER_PROCESS",
    "PODLING_INTERPRET_KERNELS",
    "PODLING_ONLY_XLA",
    "PODLING_PAD_BATCHES",
    "PODLING_PLAN",
    "TF_CPP_MIN_LOG_LEVEL",
    "TF_CPP_VMODULE",
    "TPU_LIBRARY_PATH",
    "USE_TORCH_XLA",
    "XLA_DOWNCAST_BF16",
    "XLA_USE_BF16",
    "XLA_USE_SPMD",
    # `podling fit`
    "LD_LIBRARY_PATH",
    "PODLING_DRY_RUN",
    # Compiled programs on disk
    "PODLING_CACHE_MB",
    "XLA_FLAGS",
    "XLA_PERSISTENT_CACHE_PATH",
    "XLA_PERSISTENT_CACHE_READ_ONLY",
    # Diagnostics
    "PODLING_EXPLAIN",
    "PT_XLA_DEBUG",
    "PT_XLA_DEBUG_FILE",
    "PT_XLA_DEBUG_LEVEL",
    "XLA_HLO_DEBUG",
    "XLA_IR_DEBUG",
    "XLA_METRICS_FILE",
    "XLA_SAVE_TENSORS_FILE",
    "XLA_SAVE_TENSORS_FMT",
    # A process's place in its job
    "CUDA_VISIBLE_DEVICES",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "PODLING_JOB_KEY",
    "PODLING_STORE",
    "RANK",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_USE_AGENT_STORE",
    "WORLD_SIZE",
    # `podling run`
    "PODLING_AGENT",
    "PODLING_HOST_NAME",
    "PODLING_HOSTS",
    "PODLING_HOST_INDEX",
    "PODLING_PORT",
    "PODLING_SIMULATE",
    "PODLING_SIMULATE_ANNOUNCED",
    "XDG_STATE_HOME",
    "PODLING_STALL_TIMEOUT",
    "PODLING_TIMEOUT",
    # Buckets and datasets
    "CLOUDSDK_CONFIG",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "PODLING_DATA_CACHE",
    "PODLING_DATA_CACHE_SIZE",
    "STORAGE_EMULATOR_HOST",
    # TPUs and clusters
    "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE",
    "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU",
    "CLOUD_TPU_TASK_ID",
    "GCE_METADATA_HOST",
    "LIBTPU_INIT_ARGS",
    "MEGASCALE_COORDINATOR_ADDRESS",
    "MEGASCALE_NUM_SLICES",
    "MEGASCALE_SLICE_ID",
    "SLURM_JOB_ID",
    "SLURM_LOCALID",
    "SLURM_NODEID",
    "SLURM_PTY_PORT",
    "SLURM_STEP_ID",
    "SLURM_STEP_NODELIST",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_STEP_TASKS_PER_NODE",
    "TPU_ACCELERATOR_TYPE",
    "TPU_CHIPS_PER_HOST_BOUNDS",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_HOST_BOUNDS",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_BOUNDS",
    "TPU_SKIP_MDS_QUERY",
    "TPU_VISIBLE_CHIPS",
    "TPU_WORKER_HOSTNAMES",
    "TPU_WORKER_ID",
    "XRT_TPU_CONFIG",
)


def variable(name: str) -> str | None:
    """An empty one counts as unset."""
    if name not in VARIABLES:
        raise KeyError(f"{name} is not listed in {__name__}")
    return os.environ.get(name) or None


def flag(name: str) -> bool:
    return variable(name) not in (None, "0", "false", "False")


def whole_number(name: str, default: int, least: int = 0, most: int = 2**31) -> int:
    text = variable(name)
    if text is None:
        return default
    if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
        raise RuntimeError(
            f"{name} is {text!r}, but must be a whole number from {least} to {most}."
        )
    return int(text)


def fraction(name: str, default: float) -> float:
    text = variable(name) or str(default)
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise RuntimeError(f"{name} is {text!r}, but must be a number above 0 and at most 1.")


def getenv_as(name: str, type: Callable[[str], Any], defval: Any = None) -> Any:
    """A variable of the user's own, converted. A bool is a number, `true` or `false`."""
    text = os.environ.get(name)
    if text is None:
        return defval
    try:
        if type is not bool:
            return type(text)
        word = text.strip().lower()
        return word == "true" if word in ("true", "false") else bool(int(word))
    except ValueError:
        kind = getattr(type, "__name__", type)
        raise ValueError(f"getenv_as: {name} is {text!r}, which is no {kind}.") from None
