"""Connects the engine to PyTorch and to the interpreter, once, at import."""

import atexit
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from podling import _decompositions, _device_module, _engine, _fallback, _patches, _plugins, _saving


def _arm_cut(*_: Any) -> None:
    _engine.arm_cut()


def install() -> None:
    _engine.install(_plugins.choose, _decompositions.find_decomposition, _fallback.warn_of_fallback)
    _engine.seed_all(torch.initial_seed())
    register_optimizer_step_post_hook(_arm_cut)
    torch._register_device_module("xla", _device_module)
    _saving.register_device()
    _patches.apply()
    atexit.register(_engine.prepare_exit)
