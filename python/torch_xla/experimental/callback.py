"""Tells when a tensor has been computed. Both functions wait for that on the caller's thread,
where replicas must hear of a failed step."""

import threading
from collections.abc import Callable

import torch

from podling.runtime.devices import require_xla
from torch_xla.core.xla_model import unlazy


def on_ready_callback(tensor: torch.Tensor, callback: Callable[[torch.Tensor], None]) -> None:
    require_xla("on_ready_callback", tensor)
    unlazy([tensor])
    callback(tensor)


def on_ready_event(tensor: torch.Tensor) -> threading.Event:
    event = threading.Event()
    on_ready_callback(tensor, lambda _: event.set())
    return event
