"""Fully sharded data parallelism among replicas. Each parameter is cut in place to its shard."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from podling import _engine
from podling.distributed import batches, shards
from podling.distributed.collectives import Groups
from podling.distributed.unsharding import Call, Exchange, ShardedParameter
from podling.runtime.devices import is_xla
from podling.spmd.fsdp import Wrapper, wrap_children

_NAME = "XlaFullyShardedDataParallel"
_DTYPES = (None, torch.float32, torch.float16, torch.bfloat16)
_NOT_INHERITED = ("self", "module", "auto_wrap_policy", "auto_wrapper_callable", "__class__")


def original_name(name: str) -> str:
    """Of a parameter or a buffer, before it was wrapped."""
    return name.replace("_fsdp_wrapped_module.", "").replace("_fpw_module.", "")


class XlaFlattenParamsWrapper(Wrapper):
    """Programs count on this level, in `model.module.module` and in the parameters' names."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._fpw_module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._fpw_module(*args, **kwargs)


def _own_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Those outside the nested wrappers."""
    yield module
    for child in module.children():
        if not isinstance(child, XlaFullyShardedDataParallel):
            yield from _own_modules(child)


def _materialize(module: nn.Module, init: Callable[[nn.Module], None] | None) -> None:
    def is_meta(it: nn.Module) -> bool:
        return any(t.is_meta for t in (*it.parameters(False), *it.buffers(False)))

    empty = list(filter(is_meta, dict.fromkeys(_own_modules(module))))
    if not empty:
        return
    if init is not None and not callable(init):
        raise ValueError(f"{_NAME}: expected a function as param_init_fn, but got {init!r}.")
    if init is None and (lacking := [it for it in empty if not hasattr(it, "reset_parameters")]):
        raise AttributeError(
            f"{_NAME}: {type(lacking[0]).__name__} is on the meta device, and has no "
            "reset_parameters(). Pass a param_init_fn that makes its tensors."
        )
    if init is None:
        for it in empty:
            it.to_empty(device="cpu", recurse=False).reset_parameters()  # type: ignore[operator]
        return
    # It may initialize all that it finds, so the nested wrappers show it placeholders.
    nested = set(module.modules()) - set(_own_modules(module))
    kept = [(it, it._parameters, it._buffers) for it in nested]
    try:
        for it in nested:
            for table in ("_parameters", "_buffers"):
                vars(it)[table] = {name: _placeholder(t) for name, t in vars(it)[table].items()}
        init(module)
    finally:
        for it, parameters, buffers in kept:
            it._parameters, it._buffers = parameters, buffers


def _placeholder(tensor: Any) -> Any:
    if tensor is None:
        return None
    empty = tensor.new_empty(getattr(tensor, "_orig_size", tensor.shape), device="meta")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


class XlaFullyShardedDataParallel(Wrapper):
    """Holds this replica's shard of each parameter of `module`, and gathers those outside the
    nested wrappers for each call. The backward pass leaves the shard of the mean gradient."""

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        execute_sharding_on_init: bool = True,
        optimization_barrier_in_forward: bool = True,
        optimization_barrier_in_backward: bool = True,
        sync_on_finalization: bool = False,
        disable_reshard_on_root: bool = True,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        sharding_groups: Groups = None,
        sharding_rank: int | None = None,
        sharding_world_size: int | None = None,
        shard_param_on_dim_0: bool = False,
        pin_layout_in_collective_ops: bool = True,
        reduce_scatter_bucket_size_mb: int | None = 0,
        coalesce_all_gather_ops: bool = False,
        auto_wrap_policy: Callable[..., bool] | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        _shard_size_multiple: int = 128,
        _use_xla_patched_linear: bool = True,
    ) -> None:
        options = {name: it for name, it in locals().items() if name not in _NOT_INHERITED}
        super().__init__()
        if isinstance(module, XlaFullyShardedDataParallel):
            raise RuntimeError(f"{_NAME}: the module is wrapped already. Wrap it only once.")
        if getattr(module.forward, "__func__", None) is nn.Module.forward:
            raise RuntimeError(
                f"{_NAME}: parameters are gathered when the wrapper is called, but "
                f"{type(module).__name__} has no forward method. Wrap its children or its parent."
            )
        for name in ("compute_dtype", "buffer_dtype"):
            if options[name] not in _DTYPES:
                raise ValueError(f"{_NAME}: expected a {name} in {_DTYPES}, got {options[name]!r}.")
        self.rank, self.world_size = place = shards.place(_NAME, sharding_groups)
        if sharding_groups is not None and (sharding_rank, sharding_world_size) != place:
            raise ValueError(
                f"{_NAME}: with these sharding_groups, this replica needs sharding_rank={place[0]} "
                f"and sharding_world_size={place[1]}, but has {sharding_rank} and "
                f"{sharding_world_size}."
            )
        self.sharding_groups, self.flatten_parameters = sharding_groups, flatten_parameters
        self.reshard_after_forward = reshard_after_forward
        self.disable_reshard_on_root, self._is_root = disable_reshard_on_root, True
        self.compute_dtype = compute_dtype or torch.float32
        self.buffer_dtype = buffer_dtype or self.compute_dtype
        self._keeps_rows = shard_param_on_dim_0 and not flatten_parameters
        self._multiple = self.world_size * (1 if self._keeps_rows else _shard_size_multiple)
        # Half of the division comes before the sum, which in float16 might overflow.
        predivide = 2 ** (self.world_size.bit_length() // 2)
        self._exchange = Exchange(
            *(sharding_groups, self.world_size, compute_dtype, fp32_reduce_scatter),
            *(optimization_barrier_in_forward, optimization_barrier_in_backward),
            *(predivide, self.world_size / predivide),
        )

        if auto_wrap_policy is not None:
            wrap = auto_wrapper_callable or XlaFullyShardedDataParallel
            kind = XlaFullyShardedDataParallel
            wrap_children(module, kind, auto_wrap_policy, lambda child: wrap(child, **options))
        _materialize(module, param_init_fn)
        was_on_device = any(is_xla(p) for it in _own_modules(module) for p in it.parameters(False))
        self._sharded = self._shard_parameters(module)
        self._move_buffers(module, buffer_dtype or compute_dtype)
        self._fsdp_wrapped_module = XlaFlattenParamsWrapper(module)
        for wrapper in self._wrappers():
            wrapper._is_root = wrapper is self
        if execute_sharding_on_init and was_on_device:
            _engine.flush()

    def _cut(self, whole: torch.Tensor) -> torch.Tensor:
        padded = shards.pad(whole if self._keeps_rows else whole.flatten(), self._multiple)
        return padded.tensor_split(self.world_size)[self.rank].to("xla", copy=True)

    def _shard_parameters(self, module: nn.Module) -> list[ShardedParameter]:
        found: dict[Any, ShardedParameter] = {}
        for owner in dict.fromkeys(_own_modules(module)):
            for name, param in owner.named_parameters(recurse=False, remove_duplicate=False):
                shape = getattr(param, "_orig_size", param.shape)
                sharded = found.setdefault(param, ShardedParameter([], shape))
                sharded.owners.append((owner, name))
                if not hasattr(param, "_is_sharded"):  # else it is tied
                    param.grad, param.data = None, self._cut(param.detach())
                    self._mark(sharded)
        return list(found.values())

    def _mark(self, sharded: ShardedParameter) -> None:
        marks = {"_is_sharded": True, "_orig_size": sharded.shape, "_shard_count": self.world_size}
        vars(sharded.shard).update(marks)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for sharded in self._sharded:  # a deep copy of a parameter has no attributes
            self._mark(sharded)

    def _move_buffers(self, module: nn.Module, dtype: torch.dtype | None) -> None:
        self._buffer_dtypes: dict[tuple[nn.Module, str], torch.dtype] = {}
        for owner in _own_modules(module):
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
                if dtype and buffer.is_floating_point() and buffer.dtype != dtype:
                    self._buffer_dtypes[owner, name] = buffer.dtype
                    buffer = buffer.to(dtype)
                owner._buffers[name] = buffer.to("xla")

    def _wrappers(self) -> list["XlaFullyShardedDataParallel"]:
        return [it for it in self.modules() if isinstance(it, XlaFullyShardedDataParallel)]

    @property
    def sharded_params(self) -> list[nn.Parameter]:
        return [it.shard for it in self._sharded]

    @property
    def params_with_grad(self) -> list[nn.Parameter]:
        return [it for it in self.parameters() if it.grad is not None]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (dtype := self.compute_dtype) != torch.float32:
            args, kwargs = batches.map_tensors(
                (args, kwargs), lambda it, _: it.to(dtype) if it.is_floating_point() else it
            )
        if not self._sharded:
            return self.module(*args, **kwargs)
        is_needed_soon = self._is_root and self.disable_reshard_on_root
        reshards = self.reshard_after_forward and not is_needed_soon
        return Call(self._sharded, self._exchange).run(self.module, args, kwargs, reshards)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, groups: Groups = None
    ) -> torch.Tensor:
        """By the norm of the whole gradient, which it returns. Every replica must call it."""
        return shards.clip_grad_norm_(self.parameters(), max_norm, norm_type, [groups])

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Gradients are reduced all the same: they add up alike, and none is held whole."""
        return contextlib.nullcontext()

    def set_gradient_divide_factors(self, pre: float, post: float, recursive: bool) -> None:
        """Gradients are divided before and after their sum. With 1 and 1 they are averaged."""
        for wrapper in self._wrappers() if recursive else [self]:
            wrapper._exchange.predivide = pre
            wrapper._exchange.postdivide = wrapper.world_size if pre == post == 1 else post

    def get_original_names_and_sharded_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return [(original_name(name), param) for name, param in self.named_parameters()]

    def get_shard_metadata(self) -> dict[str, Any]:
        """What `consolidate_sharded_state_dicts` needs beside the replicas' state dicts."""
        wrappers = self._wrappers()
        shapes = {it.shard: it.shape for wrapper in wrappers for it in wrapper._sharded}
        dtypes = {key: it for wrapper in wrappers for key, it in wrapper._buffer_dtypes.items()}
        parameters = {
            name: {"_orig_size": shapes[param], "_orig_name": name}
            for name, param in self.named_parameters(remove_duplicate=False)
        }
        buffers = {
            f"{path}.{name}": {"_orig_dtype": dtypes[owner, name]}
            for path, owner in self.named_modules(remove_duplicate=False)
            for name in owner._buffers
            if (owner, name) in dtypes
        }
        return {
            "shard_info": {"": parameters},
            "flatten_info": {},
            "buffer_info": buffers,
            "world_size": self.world_size,
            "rank": self.rank,
        }

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Also takes a whole state dict, with the original names, and keeps this replica's part."""
        if self._is_root:
            cutters = {id(param): it for it in self._wrappers() for param in it.sharded_params}
            for name, own in self.state_dict(keep_vars=True).items():
                if (key := prefix + original_name(name)) in state_dict:
                    value = state_dict.pop(key)
                    if id(own) in cutters and value.shape == own._orig_size:
                        value = cutters[id(own)]._cut(value.detach())
                    state_dict[prefix + name] = value
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, world_size={self.world_size}, compute_dtype={self.compute_dtype}"
