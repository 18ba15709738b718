"""Usually imported as `xc`."""

from podling.checkpoint.manager import CheckpointManager
from podling.checkpoint.planners import SPMDLoadPlanner, SPMDSavePlanner, prime_optimizer
from torch_xla._submodules import alias

alias(__name__, "manager", "planners", "util")

__all__ = ["CheckpointManager", "SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]
