"""The caller's logits processors and stopping criteria, which expect tensors on the device."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from podling.integrations.generation.transfers import moved
from podling.runtime.devices import is_xla


class _Ids(torch.Tensor):
    """The ids so far. They are sliced on the host, so the last few have one shape at any length."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> torch.Tensor:
        return _sent(self.cpu()[moved(index, "cpu")], self.device)


def _sent(ids: torch.Tensor, device: torch.device) -> torch.Tensor:
    return ids.contiguous().to(device).as_subclass(_Ids)


class _OnDevice:
    def __init__(self, callback: Callable[..., Any], device: torch.device) -> None:
        self._callback, self._device = callback, device
        self._history: tuple[torch.Tensor, ...] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._callback, name)

    def __call__(self, input_ids: torch.Tensor, scores: Any) -> Any:
        if isinstance(scores, tuple):  # a criterion gets those of every step
            scores = self._history = self._history + moved(
                scores[len(self._history) :], self._device
            )
        elif scores is not None:
            scores = scores.to(self._device)
        ids = _sent(input_ids, self._device)
        result = moved(self._callback(ids, scores), "cpu")
        input_ids.copy_(ids)  # it may have edited them
        return result


def _for_host(callback: Any, device: torch.device) -> Any:
    """Transformers' own work anywhere, unless they were given a model or a device to keep."""
    is_own = type(callback).__module__.startswith("transformers.generation.")
    if not is_own or hasattr(callback, "model") or hasattr(callback, "device"):
        return _OnDevice(callback, device)
    if constants := {name: it.cpu() for name, it in vars(callback).items() if is_xla(it)}:
        callback = copy.copy(callback)
        vars(callback).update(constants)
    return callback


def for_host(options: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The callbacks among `generate`'s arguments, for a loop that runs on the host."""
    adapted: dict[str, Any] = {
        name: [_for_host(it, device) for it in options[name]]
        for name in ("logits_processor", "stopping_criteria")
        if options.get(name)
    }
    if allowed := options.get("prefix_allowed_tokens_fn"):
        adapted["prefix_allowed_tokens_fn"] = lambda row, ids: moved(
            allowed(row, _sent(ids, device)), "cpu"
        )
    return adapted
