"""Lightning and Fabric, under each of their names."""

import functools
from importlib import import_module
from typing import Any

import torch

from podling import _engine
from podling.distributed import exchange
from podling.integrations.import_hooks import patch
from podling.runtime import ranks

_CONVERSIONS = (
    "convert_input",
    "convert_module",
    "convert_output",
    "forward_context",
    "module_init_context",
    "tensor_init_context",
)


def _init_precision(package: str, original: Any, plugin: Any, precision: str = "32-true") -> None:
    # Its plugin for XLA only sets a variable, so those for other devices do the work.
    if precision not in ("16-true", "bf16-true", "bf16-mixed"):
        return original(plugin, precision)
    original(plugin, "32-true")
    plugins = import_module(f"{package}.plugins.precision")
    if precision == "bf16-mixed":
        usual = plugins.MixedPrecision(precision, "xla")
    else:
        usual = plugins.HalfPrecision(precision)
    plugin.precision = precision
    plugin._desired_dtype = torch.float16 if precision == "16-true" else torch.bfloat16
    for name in _CONVERSIONS:
        setattr(plugin, name, getattr(usual, name))


def _broadcast(original: Any, strategy: Any, obj: Any, src: int = 0) -> Any:
    # Lightning makes each replica's own object a tensor, and broadcasts among tensors of unequal
    # lengths, which no device can do.
    if torch.is_tensor(obj) or not strategy._launched:
        return original(strategy, obj, src)
    sent = obj if ranks.global_ordinal() == src else None
    return exchange.mesh_reduce("broadcast", sent, lambda objects: objects[src])


@functools.total_ordering
class _ThreadLocalRank:
    """A number that is each replica's own."""

    def __index__(self) -> int:
        return ranks.global_ordinal()

    def __eq__(self, other: object) -> bool:
        return int(self) == other

    def __lt__(self, other: int) -> bool:
        return int(self) < other

    def __repr__(self) -> str:
        return str(int(self))


def _give_thread_its_rank(module: str, original: Any, strategy: Any) -> None:
    # Lightning keeps one rank for a process. Unless replica 0 set it last, none would log or save.
    original(strategy)
    if len(_engine.local_devices()) > 1:
        import_module(module).rank_zero_only.rank = _ThreadLocalRank()


def _adapt_strategy(module: str, name: str) -> None:
    set_up = "setup_environment" if "fabric" in module else "setup_distributed"
    patch(module, f"{name}.{set_up}")(functools.partial(_give_thread_its_rank, module))
    patch(module, f"{name}.broadcast")(_broadcast)


for _package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
    _init = functools.partial(_init_precision, _package)
    patch(f"{_package}.plugins.precision.xla", "XLAPrecision.__init__")(_init)
    _adapt_strategy(f"{_package}.strategies.xla", "XLAStrategy")
    if _package.endswith("fabric"):
        _adapt_strategy(f"{_package}.strategies.xla_fsdp", "XLAFSDPStrategy")
