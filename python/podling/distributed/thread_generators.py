"""Gives replicas that are threads of one process a default CPU generator each.

With the one that PyTorch has, they would draw in turns, and get different weights from one seed.
"""

import threading
from collections.abc import Callable

import torch

_shared = torch.default_generator


class _Own(threading.local):
    generator = _shared


own = _Own()
# They make PyTorch draw from `own`, which slows its draws, so only such replicas run them.
installers: list[Callable[[], object]] = []


def install(count: int) -> list[torch.Generator]:
    """Returns one for each replica, which goes on from where the process stands, as a fork would.
    Call it before any runs, because one that seeds itself seeds the shared generator too."""
    for installer in installers:
        installer()
    return [_shared.clone_state() for _ in range(count)]


def seed_other_threads(seed: int) -> None:
    """Those of loaders, which have no generator of their own."""
    if own.generator is not _shared:
        _shared.manual_seed(seed)
