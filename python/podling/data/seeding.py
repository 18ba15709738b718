"""Lends the global generators to a sample's transforms, only while the loop cannot be drawing."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from torch.utils.data import get_worker_info

_numpy_bits = np.random.MT19937(0)


def may_borrow() -> bool:
    """Any other thread shares the generators with a loop that may draw at any time."""
    return threading.current_thread() is threading.main_thread()


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Where that could rewind another thread's draws, the generators are left as they are."""
    if not may_borrow():
        yield
        return
    if get_worker_info() is not None:  # whose generators serve nothing else
        _seed(seed)
        yield
        return
    torch_state, python_state = torch.default_generator.get_state(), random.getstate()
    numpy_bits, numpy_state = get_bit_generator(), np.random.get_state(legacy=False)
    try:
        set_bit_generator(_numpy_bits)
        _seed(seed)
        yield
    finally:
        torch.default_generator.set_state(torch_state)
        random.setstate(python_state)
        set_bit_generator(numpy_bits)
        if numpy_state["has_gauss"]:  # the spare one of a pair, which the exchange has dropped
            np.random.set_state(numpy_state)
