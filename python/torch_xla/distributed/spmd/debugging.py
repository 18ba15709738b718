"""Drawings of shardings. `podling.sharding_report` covers a whole model."""

from podling.spmd.visualization import visualize_sharding, visualize_tensor_sharding

__all__ = ["visualize_sharding", "visualize_tensor_sharding"]
