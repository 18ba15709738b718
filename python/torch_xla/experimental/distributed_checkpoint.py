"""Usually imported as `xc`."""

from podling._checkpoints.manager import CheckpointManager
from podling._checkpoints.planners import SPMDLoadPlanner, SPMDSavePlanner, prime_optimizer

__all__ = ["CheckpointManager", "SPMDLoadPlanner", "SPMDSavePlanner", "prime_optimizer"]
