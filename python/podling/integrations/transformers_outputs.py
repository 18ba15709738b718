"""Gives the outputs of a padded Transformers model the shapes that its caller expects."""

import functools
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from podling.integrations.transformers_padding import Lengths

_PER_TOKEN = (
    "logits",
    "last_hidden_state",
    "hidden_states",
    "router_logits",
    "decoder_hidden_states",
    "encoder_last_hidden_state",
    "encoder_hidden_states",
)

# Set by a caller that knows that its outputs may not be contiguous.
accepts_views = ContextVar("accepts_views", default=False)


def _make_contiguous(outputs: Any, names: Iterable[str]) -> None:
    def copy(name: str, view: torch.Tensor) -> torch.Tensor:
        with torch.set_grad_enabled(view.requires_grad):
            is_by_row = name == "router_logits" and view.dim() == 3
            return view.flatten(0, 1) if is_by_row else view.contiguous()

    for name in () if accepts_views.get() else names:
        if (views := vars(outputs).get(name)) is not None:
            outputs[name] = tree_map_only(torch.Tensor, functools.partial(copy, name), views)


@functools.cache
def _copying_when_read(kind: type) -> type:
    """A view records no op, but `view()` refuses it. A copy would put the exact length into the
    model's program, even if only the loss is used. So each output is copied when it is read."""

    class Cropped(kind):  # type: ignore[misc, valid-type]
        def __getattribute__(self, name: str) -> Any:
            if name in _PER_TOKEN:
                _make_contiguous(self, [name])
            elif name in ("items", "values"):
                _make_contiguous(self, _PER_TOKEN)
            return super().__getattribute__(name)

        def __getitem__(self, key: Any) -> Any:
            name = list(self)[key] if isinstance(key, int) else key
            is_field = isinstance(name, str) and name in self
            return getattr(self, name) if is_field else super().__getitem__(key)

        def get(self, key: str, default: Any = None) -> Any:
            return self[key] if key in self else default  # noqa: SIM401

        def __reduce__(self) -> Any:
            return kind(**self).__reduce__()

    Cropped.__name__ = Cropped.__qualname__ = kind.__name__
    return Cropped


def _crop_cache(cache: Any, length: int) -> None:
    for layer in cache.layers:
        if layer.get_seq_length() > length:
            layer.crop(length - layer.get_seq_length())


def crop(outputs: Any, rows: int, lengths: Lengths) -> Any:
    """Changes a `ModelOutput` in place, and records no op."""
    source, target = lengths[0], lengths[-1]

    def view(name: str, tensor: torch.Tensor) -> torch.Tensor:
        if name == "router_logits":
            tensor = tensor.unflatten(0, (rows, -1))
        length = source if name.startswith("encoder_") else target
        return tensor[:, :length] if tensor.dim() == 3 else tensor

    for name, value in list(outputs.items()):
        if name in _PER_TOKEN:
            outputs[name] = tree_map_only(torch.Tensor, functools.partial(view, name), value)
        elif hasattr(value, "cross_attention_cache"):
            _crop_cache(value.self_attention_cache, target)
            _crop_cache(value.cross_attention_cache, source)
        elif hasattr(value, "layers"):
            _crop_cache(value, target)
    kind: type = type(outputs)
    if kind.__module__ != __name__:
        outputs.__class__ = _copying_when_read(kind)
    return outputs
