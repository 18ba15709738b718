"""Optimizers take their fast forms on xla, read nothing from it, and keep their state sharded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from podling import _engine
from podling.integrations.import_hooks import patch
from podling.runtime.devices import is_xla

Step = Callable[..., None]


# Optimizers take their foreach, fused and capturable forms only on the devices of these lists.
@patch("torch.utils._foreach_utils", "_get_foreach_kernels_supported_devices")
@patch("torch.utils._foreach_utils", "_get_fused_kernels_supported_devices")
def _list_xla(original: Callable[[], list[str]]) -> list[str]:
    return [*original(), "xla"]


@patch("torch.optim.optimizer", "_get_capturable_supported_devices")
def _list_xla_as_capturable(original: Callable[[bool], Any], supports_xla: bool = True) -> Any:
    return original(True)


@patch("torch.optim.optimizer", "Optimizer._process_value_according_to_param_policy")
def _load_sharded(original: Any, param: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    # Optimizer.load_state_dict makes new tensors, which would be replicated.
    value = original(param, *args, **kwargs)
    sharding = _engine.sharding_of(param)
    if sharding and is_xla(value) and value.shape == param.shape:
        _engine.mark_sharding(value, sharding)
    return value


def _on_xla(params: Sequence[torch.Tensor]) -> bool:
    return bool(params) and all(is_xla(param) for param in params)


def _move(counters: Sequence[torch.Tensor], params: Sequence[torch.Tensor] | None) -> None:
    """Put each counter beside its parameter, or on the CPU. Loading a state dict misplaces them."""
    for i, counter in enumerate(counters):
        device = params[i].device if params else torch.device("cpu")
        if counter.device != device:
            counter.data = counter.to(device)


@patch("torch.optim.asgd", "asgd")
def _asgd(original: Step, params: list[torch.Tensor], *lists: Any, **options: Any) -> None:
    """ASGD keeps its counters on the device, and only its capturable form leaves them there."""
    if _on_xla(params) and lists:
        _move(lists[-1], params)
        options["capturable"] = True
    original(params, *lists, **options)


@patch("torch.optim.nadam", "nadam")
def _nadam(original: Step, params: list[torch.Tensor], *lists: Any, **options: Any) -> None:
    """NAdam reads its momentum products, which therefore belong on the CPU."""
    if _on_xla(params) and len(lists) == 5 and not options.get("capturable"):
        _move(lists[3], None)
    original(params, *lists, **options)


def _rms(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean().sqrt()


def _adafactor_step(
    param: torch.Tensor,
    grad: torch.Tensor,
    rows: torch.Tensor,
    columns: torch.Tensor,
    variance: torch.Tensor,
    count: torch.Tensor,
    options: dict[str, Any],
) -> None:
    """Shazeer and Stern (2018), algorithms 4 and 5, with decoupled weight decay."""
    lr, floor = options["lr"], options["eps1"]
    floor = torch.finfo(param.dtype).eps if floor is None else floor
    t = count.add_(1).item()
    rate = lr.clamp(max=t**-0.5) if torch.is_tensor(lr) else min(lr, t**-0.5)
    size = _rms(param).clamp(min=options["eps2"]) * rate
    if options["weight_decay"] != 0:
        param.mul_(1 - lr * options["weight_decay"])

    square, weight = grad.square(), t ** options["beta2_decay"]
    if grad.dim() > 1:
        rows.lerp_(square.mean(-1, keepdim=True), weight)
        columns.lerp_(square.mean(-2, keepdim=True), weight)
        estimate = rows * columns / rows.mean(-2, keepdim=True).clamp(min=floor)
    else:
        estimate = variance.lerp_(square, weight)
    update = grad * estimate.clamp(min=floor**2).rsqrt()
    size = size / (_rms(update) / options["d"]).clamp(min=1)
    param.addcmul_(update, size, value=1 if options["maximize"] else -1)


@patch("torch.optim._adafactor", "adafactor")
def _adafactor(original: Step, params: list[torch.Tensor], *lists: Any, **options: Any) -> None:
    """PyTorch's Adafactor reads two norms of each parameter."""
    scaled = options.get("grad_scale") is not None or options.get("found_inf") is not None
    if not _on_xla(params) or len(lists) != 5 or scaled:
        return original(params, *lists, **options)
    _move(lists[-1], None)
    for param, grad, rows, columns, variance, count in zip(params, *lists, strict=True):
        _adafactor_step(param, grad, rows, columns, variance, count, options)
