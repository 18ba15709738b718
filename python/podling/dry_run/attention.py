"""The arithmetic of cuDNN's attention calls, which XLA does not count, from optimized HLO text."""

import math
import re

_CALL = re.compile(r'= \(\w+\[([\d,]+)\].*custom_call_target="__cudnn\$fmha(\w+)"(.*)')
_SCORES = re.compile(r'"intermediate_tensor_shape": ?\{.*?"dimensions": ?\[([^\]]*)\]')
_WINDOW = re.compile(r'"sliding_window_length": ?(\d+)')


def _numbers(text: str) -> list[int]:
    return [int(it) for it in re.findall(r"\d+", text)]


def _scores(config: str) -> float:
    """Those that a causal mask or a window leaves. Padding is known only at run time."""
    shape, window = _SCORES.search(config), _WINDOW.search(config)
    if shape is None:
        return 0
    *heads, queries, keys = _numbers(shape[1])
    reach = min(int(window[1]) or keys if window else keys, keys)
    each = reach - reach * reach / (2 * keys) if "CAUSAL" in config else reach
    return math.prod(heads) * queries * each


def cudnn_flops(hlo: str) -> float:
    total = 0.0
    for result, name, config in _CALL.findall(hlo):
        # The backward pass computes the scores again, and then four gradients.
        products = 5 if name.endswith("Backward") else 2
        total += products * 2 * _numbers(result)[-1] * _scores(config)
    return total
