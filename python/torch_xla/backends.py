"""The precision of float32 products, which is PyTorch's own setting under other names."""

import torch

_IN_PYTORCH = {"default": "medium", "high": "high", "highest": "highest"}


def set_mat_mul_precision(precision: str) -> None:
    if precision not in _IN_PYTORCH:
        raise ValueError(
            f"set_mat_mul_precision: expected one of {list(_IN_PYTORCH)}, but got {precision!r}."
        )
    torch.set_float32_matmul_precision(_IN_PYTORCH[precision])


def get_mat_mul_precision() -> str:
    return torch.get_float32_matmul_precision().replace("medium", "default")
