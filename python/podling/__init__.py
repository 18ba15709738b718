"""PyTorch on XLA devices. Importing it adds the device `xla`, which starts at its first use."""

from podling._installation import check_installation

__version__ = check_installation()

from podling import data
from podling.compile.kernels import KernelWarning
from podling.compile.replay.capture import CaptureWarning, capture
from podling.data.padding import PadCollator
from podling.diagnostics.compile_warnings import RecompileWarning
from podling.diagnostics.observer import explain
from podling.integrations.startup import install
from podling.parallel.parallelize import parallelize
from podling.parallel.weights import load_weights, save_weights
from podling.runtime.fallback import FallbackWarning
from podling.runtime.precision import PrecisionWarning
from podling.runtime.rng import RandomState
from podling.spmd.report import ShardingReport, sharding_report
from podling_host.base.environment import variable as _variable
from podling_host.base.plan import Plan

if _folder := _variable("PODLING_DRY_RUN"):
    from podling.dry_run.recording import Recording as _Recording

    install(_Recording(_folder))
else:
    install(None)

__all__ = [
    "CaptureWarning",
    "FallbackWarning",
    "KernelWarning",
    "PadCollator",
    "Plan",
    "PrecisionWarning",
    "RandomState",
    "RecompileWarning",
    "ShardingReport",
    "__version__",
    "capture",
    "data",
    "explain",
    "load_weights",
    "parallelize",
    "save_weights",
    "sharding_report",
]
