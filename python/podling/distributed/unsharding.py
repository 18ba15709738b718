"""The whole parameters of one call of an FSDP module, from its forward to its backward pass."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from podling import _engine
from podling.distributed import batches, shards
from podling.distributed.collectives import Groups
from podling.runtime.devices import is_xla


@dataclass
class ShardedParameter:
    """A parameter that holds only its shard, and the modules that have it, each with its name."""

    owners: list[tuple[nn.Module, str]]
    shape: torch.Size

    @property
    def shard(self) -> Any:
        owner, name = self.owners[0]
        return owner._parameters[name]


@dataclass
class Exchange:
    """How a module's parameters are gathered, and their gradients reduced."""

    groups: Groups
    count: int
    compute_dtype: torch.dtype | None
    reduces_in_float32: bool
    fences_forward: bool
    fences_backward: bool
    predivide: float
    postdivide: float

    def gather(
        self, parts: list[torch.Tensor], shapes: list[torch.Size], after: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Without a barrier with `after`, XLA may gather every layer at the start of the step."""
        if after:
            parts = torch.ops.podling.optimization_barrier([*parts, after[0]])[:-1]
        if dtype := self.compute_dtype:
            parts = [it.to(dtype) if it.is_floating_point() else it for it in parts]
        joined = shards.all_gather(parts, self.groups)
        return [shards.unpad(it, shape).clone() for it, shape in zip(joined, shapes, strict=True)]

    def reduce(self, gradients: list[torch.Tensor], like: list[torch.Size]) -> list[torch.Tensor]:
        padded = []
        for gradient, shape in zip(gradients, like, strict=True):
            if self.reduces_in_float32:
                gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
            whole = shards.pad(gradient.flatten() / self.predivide, self.count * shape.numel() or 1)
            padded.append(whole.view(self.count * shape[0], *shape[1:]))
        return shards.reduce_scatter("sum", padded, 1 / self.postdivide, self.groups)


def _tensors(data: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor, _: Any) -> torch.Tensor:
        found.append(tensor)
        return tensor

    batches.map_tensors(data, note)
    return list(filter(is_xla, found))


def _node(tensor: torch.Tensor) -> Any:
    """A view's own node leaves the graph if the view is written to."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def _begin_round(parts: list[torch.Tensor]) -> list[torch.Tensor]:
    """The engine ends a program where the next round of a loop uses a parameter: in an op that
    autograd records, or else in a product. Gathered weights are new each time, and do not count."""
    if torch.is_grad_enabled() and any(it.requires_grad for it in parts):
        return [it.clone() for it in parts]
    if parts[0].is_floating_point():
        corner = parts[0].flatten()[None, :1]
        corner.mm(corner.T)
    return parts


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: "Call", after: list[torch.Tensor], *parts: torch.Tensor) -> Any:
        ctx.call, ctx.exchange = weakref.ref(call), call.exchange
        ctx.shapes = [it.shape for it in parts]
        ctx.set_materialize_grads(False)  # an unused parameter gets no gradient
        wholes = call.exchange.gather(list(parts), call.shapes, after)
        frozen = (it for it, part in zip(wholes, parts, strict=True) if not part.requires_grad)
        ctx.mark_non_differentiable(*frozen)
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        used = {i: it for i, it in enumerate(gradients) if it is not None}
        reduced = ctx.exchange.reduce([*used.values()], [ctx.shapes[i] for i in used])
        # A reentrant checkpoint comes here in a pass of its own, before the module's has ended.
        if (call := ctx.call()) and call.backward_pass == torch._C._current_graph_task_id():
            call.end_backward()
        by_position = dict(zip(used, reduced, strict=True))
        return None, None, *map(by_position.get, range(len(gradients)))


class Call:
    """Autograd saves the whole parameters. To reshard them is to empty their storage, which the
    backward pass fills again when it reaches an output."""

    def __init__(self, parameters: list[ShardedParameter], exchange: Exchange) -> None:
        self._parameters, self.exchange = parameters, exchange
        self.shapes = [it.shape for it in parameters]
        self._versions = [it.shard._version for it in parameters]
        self.backward_pass: int | None = None
        self._wholes: list[torch.Tensor] = []
        self._escaped: set[int] = set()  # storages that the outputs share
        self._is_resharded = False
        self._is_differentiated = False  # the graph of the backward pass holds the parameters too
        self._hidden: list[tuple[dict[str, Any], str, Any]] = []

    @torch._disable_dynamo  # each call's storages would be another graph
    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, reshards: bool) -> Any:
        inputs = _tensors((args, kwargs))
        earlier = {_node(it) for it in inputs}
        parts = _begin_round([it.shard for it in self._parameters])
        self._wholes = _Gather.apply(self, inputs if self.exchange.fences_forward else [], *parts)
        self._install()
        try:
            result = function(*args, **kwargs)
        finally:
            self._uninstall()
        outputs = _tensors(result) if torch.is_grad_enabled() else []
        self._escaped = {it.untyped_storage()._cdata for it in outputs}
        nodes = {_node(it) for it in outputs} - {None, *earlier, *map(_node, self._wholes)}
        for node in nodes:
            node.register_prehook(self._begin_backward)
        is_recomputing = torch._C._current_graph_task_id() >= 0
        if nodes and reshards and not is_recomputing:
            self._reshard()
        return result

    def _install(self) -> None:
        """As plain attributes, which hide the shards from `forward` but not from `parameters`."""
        for parameter, whole in zip(self._parameters, self._wholes, strict=True):
            for owner, name in parameter.owners:
                self._hidden.append((vars(owner), name, vars(owner).get(name)))
                vars(owner)[name] = whole

    def _uninstall(self) -> None:
        while self._hidden:
            attributes, name, outer = self._hidden.pop()
            if outer is None:
                attributes.pop(name, None)
            else:
                attributes[name] = outer

    def _reshard(self) -> None:
        for whole in self._wholes:
            if whole.untyped_storage()._cdata not in self._escaped:
                _engine.swap_storages(whole, whole.new_empty(0))
        self._is_resharded = True

    @torch.no_grad()
    def _unshard(self, after: list[torch.Tensor]) -> None:
        parts = [it.shard for it in self._parameters]
        if [it._version for it in parts] != self._versions:
            raise RuntimeError(
                "XlaFullyShardedDataParallel: a parameter has been modified by an inplace "
                "operation since the forward pass. Call backward() before the optimizer's step()."
            )
        gathered = self.exchange.gather(parts, self.shapes, after)
        for whole, again in zip(self._wholes, gathered, strict=True):
            _engine.swap_storages(whole, again)
        self._is_resharded = False

    def _begin_backward(self, gradients: Any) -> None:
        if self._hidden:
            return
        if self._is_resharded:
            self._unshard(_tensors(gradients) if self.exchange.fences_backward else [])
        self._install()  # for a checkpoint inside
        self.backward_pass = torch._C._current_graph_task_id()
        self._is_differentiated |= torch.is_grad_enabled()
        torch.autograd.Variable._execution_engine.queue_callback(self.end_backward)

    def end_backward(self) -> None:
        self._uninstall()
        if not self._is_resharded and not self._is_differentiated:
            self._reshard()
