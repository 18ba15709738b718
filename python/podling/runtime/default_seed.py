"""The seed of a job's devices where the script has set none."""

import torch

from podling import _engine
from podling.job import job

_SEED_AT_IMPORT = torch.initial_seed()


def _is_unseeded(generator: torch.Generator) -> bool:
    # PyTorch picks a seed of 53 bits. One that a script has set before this import is short.
    return generator.initial_seed() == _SEED_AT_IMPORT >= 2**32 and generator.get_offset() == 0


def seed_replica() -> None:
    """As on CUDA, each draws its own numbers, even after a fork."""
    if _is_unseeded(generator := _engine.default_generator(_engine.current_device())):
        generator.seed()


def seed_spmd_host() -> None:
    """All feed one program, so they take the seed of the first to ask."""
    if job.process().count > 1 and _is_unseeded(generator := _engine.default_generator(0)):
        generator.manual_seed(int(job.store().compare_set("seed", "", str(_SEED_AT_IMPORT))))
