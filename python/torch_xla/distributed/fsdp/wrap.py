"""Policies for `auto_wrap_policy`, to be bound with functools.partial."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import nn


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return recurse or lambda_fn(module)


def transformer_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, transformer_layer_cls: Any
) -> bool:
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    min_num_params: int = 10**8,
    force_leaf_modules: Iterable[type] | None = None,
    exclude_wrap_modules: Iterable[type] | None = None,
) -> bool:
    # Attention reads its children's weights without calling them, and containers have no forward.
    usual = [nn.MultiheadAttention] if recurse else [nn.ModuleList, nn.ModuleDict]
    given = force_leaf_modules if recurse else exclude_wrap_modules
    excluded = tuple(usual if given is None else given)
    return unwrapped_params >= min_num_params and not isinstance(module, excluded)


def recursive_wrap(
    module: nn.Module,
    auto_wrap_policy: Callable[..., bool],
    wrapper_cls: Callable[..., nn.Module],
    ignored_modules: Collection[nn.Module],
    ignored_params: Collection[nn.Parameter],
    only_wrap_children: bool = False,
    **kwargs: Any,
) -> tuple[nn.Module, int]:
    """The module or its wrapper, and how many elements of parameters are now within wrappers."""
    from torch.distributed.fsdp.wrap import _recursive_wrap

    def policy(module: nn.Module, recurse: bool, nonwrapped_numel: int) -> bool:
        return auto_wrap_policy(module=module, recurse=recurse, unwrapped_params=nonwrapped_numel)

    ignored = set(ignored_modules), set(ignored_params)
    return _recursive_wrap(module, policy, wrapper_cls, *ignored, only_wrap_children, **kwargs)
