"""ZeRO's first stage (Rajbhandari et al., 2020): the replicas split an optimizer's state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from podling import _engine
from podling.distributed import shards
from podling.distributed.collectives import Groups
from podling.runtime import ranks
from podling.runtime.devices import is_xla

_NAME = "ZeroRedundancyOptimizer"

# The stages of a reduction, each with a "sharding_group" and a "scale_factor".
Scheme = Sequence[Mapping[str, Any]] | None


def _parameters(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


class ZeroRedundancyOptimizer(torch.optim.Optimizer):
    """Runs `optimizer_class(**defaults)` on this replica's rows of each parameter. A step averages
    the gradients, by default clips their norm to 1, and gathers the new parameters."""

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., torch.optim.Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        pin_layout: bool = True,
        sharding_groups: Groups = None,
        grad_norm_groups: Groups = None,
        lazy_init: bool = False,
        bucket_cap_mb_all_gather: int = 0,
        bucket_cap_mb_reduce_scatter: int = 0,
        use_grad_acc_hook: bool = False,
        save_master_weights: bool = False,
        higher_cc_precision: bool = False,
        **defaults: Any,
    ) -> None:
        self.inited = False
        super().__init__(params, defaults)
        self._make_base = lambda groups: optimizer_class(groups, **defaults)
        self.optimizer_dtype = optimizer_dtype
        self.grad_clipping, self.max_norm = grad_clipping, 1.0 if max_norm is None else max_norm
        self.grad_norm: torch.Tensor | None = None
        self._sharding_groups = sharding_groups or [list(range(ranks.world_size()))]
        self._grad_norm_groups = grad_norm_groups
        self._gather_mib = bucket_cap_mb_all_gather or shards.BUCKET_MIB
        self._scatter_mib = bucket_cap_mb_reduce_scatter or shards.BUCKET_MIB
        self.use_grad_acc_hook, self.higher_cc_precision = use_grad_acc_hook, higher_cc_precision
        self.save_master_weights = save_master_weights
        self._hooks: list[RemovableHandle] = []
        if not lazy_init:
            self.init_zero()

    @property
    def sharding_groups(self) -> Groups:
        return self._sharding_groups

    @sharding_groups.setter
    def sharding_groups(self, groups: Sequence[Sequence[int]]) -> None:
        if self.inited:
            raise AssertionError(f"{_NAME}: to set sharding_groups later, pass lazy_init=True.")
        self._sharding_groups = groups

    def init_zero(self) -> None:
        """Makes the shards, and `base_optimizer` for them."""
        self.local_rank, self.local_world_size = shards.place(_NAME, self._sharding_groups)
        # As a tensor, it leaves all replicas with the same program.
        self._position = torch.tensor([self.local_rank]).to("xla")
        self.remove_hooks()
        self.base_optimizer = self._make_base([self._shard_group(it) for it in self.param_groups])
        self.defaults = self.base_optimizer.defaults
        self._share_options(self.base_optimizer, self)
        self.inited = True
        _engine.flush()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.inited:
            self.base_optimizer.add_param_group(self._shard_group(self.param_groups[-1]))

    def _shard_group(self, group: dict[str, Any]) -> dict[str, Any]:
        if not all(map(is_xla, group["params"])):
            raise AssertionError(f"{_NAME}: expected xla parameters. Call model.to('xla') first.")
        for param in group["params"]:
            if self.use_grad_acc_hook and param.requires_grad:
                self._hooks.append(param.register_post_accumulate_grad_hook(self._accumulate))
        own = [nn.Parameter(self._cut(it), it.requires_grad) for it in group["params"]]
        return group | {"params": own}

    def _dtype(self, param: torch.Tensor) -> torch.dtype:
        return self.optimizer_dtype or torch.promote_types(param.dtype, torch.float32)

    def _cut(self, param: torch.Tensor) -> torch.Tensor:
        parts = shards.pad(param.detach(), self.local_world_size)
        parts = parts.unflatten(0, (self.local_world_size, len(parts) // self.local_world_size))
        return parts.index_select(0, self._position)[0].to(self._dtype(param), copy=True)

    def _accumulate(self, param: Any) -> None:
        gradient, param.grad = param.grad.to(self._dtype(param)), None
        earlier = getattr(param, "main_grad", None)
        param.main_grad = gradient if earlier is None else earlier.add_(gradient)

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @staticmethod
    def _share_options(source: torch.optim.Optimizer, target: torch.optim.Optimizer) -> None:
        for given, group in zip(source.param_groups, target.param_groups, strict=True):
            group.update(given, params=group["params"])

    def _pairs(self) -> list[tuple[Any, Any]]:
        """Each parameter with its shard."""
        if not self.inited:
            raise AssertionError(f"{_NAME}: with lazy_init=True, call init_zero() first.")
        return list(zip(_parameters(self), _parameters(self.base_optimizer), strict=True))

    def _gradient(self, param: Any) -> Any:
        return getattr(param, "main_grad", param.grad) if self.use_grad_acc_hook else param.grad

    @torch.no_grad()
    def _follow_parameters(self, pairs: list[tuple[Any, Any]]) -> None:
        """Takes up what the program has written since, unless the shard is the more precise."""
        for param, shard in pairs:
            if param.dtype == shard.dtype:
                shard.copy_(self._cut(param))

    def _stages(self, scheme: Scheme) -> Sequence[Mapping[str, Any]]:
        return scheme or [{"sharding_group": self._sharding_groups, "scale_factor": 1.0}]

    def _reduce_gradients(self, pairs: list[tuple[Any, Any]], scheme: Scheme) -> None:
        parts = [shards.pad(self._gradient(it), self.local_world_size) for it, _ in pairs]
        if self.higher_cc_precision:
            parts = [it.to(shard.dtype) for it, (_, shard) in zip(parts, pairs, strict=True)]
        for stage in self._stages(scheme):
            groups = stage["sharding_group"]
            scale = stage["scale_factor"] / shards.place(_NAME, groups)[1]
            parts = shards.reduce_scatter("sum", parts, scale, groups, self._scatter_mib)
        for (_, shard), part in zip(pairs, parts, strict=True):
            shard.grad = part.to(shard.dtype)

    @torch.no_grad()
    def _gather(self, pairs: list[tuple[Any, Any]], scheme: Scheme) -> None:
        parts = [shard.to(param.dtype) for param, shard in pairs]
        for stage in reversed(self._stages(scheme)):
            parts = shards.all_gather(parts, stage["sharding_group"], self._gather_mib)
        for (param, _), whole in zip(pairs, parts, strict=True):
            param.copy_(shards.unpad(whole, param.shape))

    def allgather_weights_and_update_full_parameter(self, sharding_scheme: Scheme = None) -> None:
        self._gather(self._pairs(), sharding_scheme)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        scheme = kwargs.pop("sharding_scheme", None)
        with torch.enable_grad():
            loss = closure() if closure else None
        pairs = [pair for pair in self._pairs() if self._gradient(pair[0]) is not None]
        self._follow_parameters(pairs)
        self._reduce_gradients(pairs, scheme)
        if self.grad_clipping:
            over = [it for it in (self._sharding_groups, self._grad_norm_groups) if it]
            self.grad_norm = shards.clip_grad_norm_([it for _, it in pairs], self.max_norm, 2, over)
        self._share_options(self, self.base_optimizer)
        self.base_optimizer.step(**kwargs)
        self._share_options(self.base_optimizer, self)
        self.base_optimizer.zero_grad(set_to_none=True)
        # The engine would take a collective after the inner step for the start of the next round.
        _engine.begin_optimizer_step(self._position.get_device())
        self._gather(pairs, scheme)
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none)
        for param in _parameters(self) if self.use_grad_acc_hook else ():
            vars(param).pop("main_grad", None)

    def get_shape_info(self) -> dict[int, torch.Size]:
        return dict(enumerate(param.shape for param in _parameters(self)))

    def state_dict(self) -> dict[str, Any]:
        """This replica's part, which each must save for itself."""
        pairs, state = self._pairs(), super().state_dict()
        state["base_state"] = self.base_optimizer.state_dict()["state"]
        state["shape_info"] = self.get_shape_info()
        state["shard"] = self.local_rank, self.local_world_size
        if self.save_master_weights:
            self._follow_parameters(pairs)
            state["sharded_master_weights"] = dict(enumerate(it.detach() for _, it in pairs))
        return state

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self.inited:
            self.init_zero()
        own = self.local_rank, self.local_world_size
        if (saved := tuple(state_dict.get("shard", own))) != own:
            raise ValueError(
                f"{_NAME}: this is replica {own[0]} of {own[1]}, but the state is that of "
                f"{saved[0]} of {saved[1]}. Each must save and load a file of its own."
            )
        groups, base_state = state_dict["param_groups"], state_dict["base_state"]
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.base_optimizer.load_state_dict({"state": base_state, "param_groups": groups})
        masters = state_dict.get("sharded_master_weights")
        for i, (param, shard) in enumerate(self._pairs()):
            shard.copy_(masters[i] if masters else self._cut(param))
        if masters:
            self.allgather_weights_and_update_full_parameter()
        _engine.flush()
