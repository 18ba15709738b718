"""Usually imported as `xc`."""

from podling.checkpoint.manager import CheckpointManager
from podling.checkpoint.planners import SPMDLoadPlanner, SPMDSavePlanner, prime_optimizer

__all__ = ["CheckpointManager", "SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]
