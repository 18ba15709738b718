"""The torch.distributed backend "xla", whose ranks are the replicas, in any order."""

# PyTorch's stubs describe overloads that its Python backends do not have.
# mypy: disable-error-code="override, assignment"

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from podling import _engine
from podling.distributed import collectives, exchange
from podling.job import job
from podling.runtime import ranks
from podling.runtime.devices import is_xla

Tensors = list[torch.Tensor]

_Op = dist.ReduceOp
_REDUCTIONS = [
    (_Op.SUM, "sum"),
    (_Op.AVG, "sum"),
    (_Op.PRODUCT, "mul"),
    (_Op.MIN, "min"),
    (_Op.MAX, "max"),
    (_Op.BAND, "and"),
    (_Op.BOR, "or"),
    (_Op.BXOR, "xor"),
]


def _recorded(result: Any) -> Any:
    """Work that is complete: whoever uses the result is recorded after it."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _all_groups(members: Sequence[int], count: int) -> list[list[int]]:
    """`members` and its translations, as one program must name every replica's group."""
    offsets = [member - min(members) for member in members]
    free, groups = set(range(count)), []
    while free:
        groups.append([min(free) + offset for offset in offsets])
        if not free.issuperset(groups[-1]):
            break
        free.difference_update(groups[-1])
    else:
        if list(members) in groups:
            return groups
    rest = [rank for rank in range(count) if rank not in members]
    return sorted(
        [list(members), *(rest[i : i + len(members)] for i in range(0, len(rest), len(members)))]
    )


def _on_device(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if is_xla(tensor) else tensor.detach().to("xla")


def _fill(outputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> Any:
    for output, result in zip(outputs, results, strict=True):
        output.detach().copy_(result.reshape(output.shape))
    return _recorded(list(outputs))


def _give(tensors: Tensors) -> Any:
    """For a rank that receives nothing. The root's read into CPU tensors ends its program."""
    if not all(is_xla(tensor) for tensor in tensors):
        _engine.flush()
    return _recorded(tensors)


class ProcessGroupXla(dist.ProcessGroup):
    """Its collectives are compiled into the step. CPU tensors travel through the device."""

    def __init__(self, rank: int, members: Sequence[int], name: str, ordinals: list[int]) -> None:
        super().__init__(rank, len(members))
        self._members = list(members)
        self.ordinals = ordinals  # of each rank of the default group
        self._name = name

    def getBackendName(self) -> str:
        return "xla"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def _groups(self) -> list[list[int]]:
        if ranks.is_spmd() and len(self._members) > 1:
            raise NotImplementedError(
                "under SPMD the compiler adds the collectives, and the xla backend has only "
                "barrier(). Use the gloo backend to exchange data between hosts."
            )
        if not ranks.replicated():
            return [[0]]
        groups = _all_groups(self._members, ranks.world_size())
        return [[self.ordinals[rank] for rank in group] for group in groups]

    def _reduction(self, options: Any) -> tuple[str, float]:
        op = _Op.SUM if options is None else getattr(options, "reduceOp", options)
        for known, name in _REDUCTIONS:
            if op == known:
                return name, 1 / self.size() if known == _Op.AVG else 1
        raise NotImplementedError(f"the xla backend has no reduction {op}")

    def _roots(self, options: Any) -> list[int]:
        position = 0 if options is None else options.rootRank
        return [group[min(position, len(group) - 1)] for group in self._groups()]

    def _reduced(self, tensors: Tensors, options: Any) -> Tensors:
        name, scale = self._reduction(options)
        copies = [_on_device(tensor).clone() for tensor in tensors]
        collectives.all_reduce(name, copies, scale, self._groups())
        return copies

    def _gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        if job.current().is_dry_run and not is_xla(tensor):  # it would come back as a placeholder
            return torch.stack([tensor] * self.size())
        return collectives.all_gather(_on_device(tensor).unsqueeze(0), 0, self._groups())

    def _scattered(self, tensor: torch.Tensor, options: Any) -> torch.Tensor:
        name, scale = self._reduction(options)
        whole = _on_device(tensor)
        return collectives.reduce_scatter(name, whole, scale, 0, self.size(), self._groups())

    def _swapped(self, tensor: torch.Tensor) -> torch.Tensor:
        return collectives.all_to_all(_on_device(tensor), 0, 0, self.size(), self._groups())

    def allreduce(self, tensors: Any, options: Any = None) -> Any:
        tensors = [tensors] if torch.is_tensor(tensors) else tensors
        return _fill(tensors, self._reduced(tensors, options))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, options: Any = None) -> Any:
        results = self._reduced(tensors, options)
        return _fill(tensors, results) if self.rank() == options.rootRank else _give(tensors)

    def broadcast(self, tensors: Tensors, options: Any = None) -> Any:
        # Objects and DDP's buckets travel as integers, which must not become placeholders.
        if job.current().is_dry_run and not any(
            is_xla(t) and t.is_floating_point() for t in tensors
        ):
            return _recorded(tensors)
        copies = [_on_device(tensor).clone() for tensor in tensors]
        collectives.broadcast(copies, self._roots(options), self._groups())
        return _fill(tensors, copies)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, options: Any = None) -> Any:
        for parts, tensor in zip(outputs, inputs, strict=True):
            _fill(parts, self._gathered(tensor).unbind())
        return _recorded(outputs)

    def all_gather_single(self, output: Any, tensor: Any, options: Any = None) -> Any:
        return _fill([output], [self._gathered(tensor)])

    def gather(self, outputs: list[Tensors], inputs: Tensors, options: Any = None) -> Any:
        gathered = self._gathered(inputs[0])
        return _fill(outputs[0], gathered.unbind()) if outputs else _give(inputs)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any = None) -> Any:
        parts = inputs[0] if inputs else outputs * self.size()
        whole = torch.stack([_on_device(part) for part in parts])
        collectives.broadcast([whole], self._roots(options), self._groups())
        return _fill(outputs, [whole[self.rank()]])

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any = None) -> Any:
        return _fill(outputs, [self._scattered(torch.stack(parts), options) for parts in inputs])

    def reduce_scatter_single(self, output: Any, tensor: Any, options: Any = None) -> Any:
        return _fill([output], [self._scattered(tensor, options)])

    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Any = None) -> Any:
        return _fill(outputs, self._swapped(torch.stack(inputs)).unbind())

    def all_to_all_single(
        self, output: Any, tensor: Any, received: list[int], sent: list[int], options: Any = None
    ) -> Any:
        if len({*received, *sent}) > 1:
            raise NotImplementedError(
                f"all_to_all_single: XLA exchanges parts of one size, not {sent}. Pad them."
            )
        return _fill([output], [self._swapped(tensor)])

    # Their names in earlier releases of PyTorch.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single

    def barrier(self, options: Any = None, opts: Any = None) -> Any:
        members = [self.ordinals[rank] for rank in self._members]
        exchange.rendezvous("torch.distributed.barrier", b"", members)
        return _recorded([])

    def send(self, *_: Any) -> Any:
        raise NotImplementedError(
            "the xla backend has no send or recv, as all replicas run one program. "
            "Use xm.collective_permute."
        )

    recv = recv_anysource = send


def _place() -> tuple[int, int]:
    if ranks.replicated() and len(_engine.local_devices()) > 1:
        raise RuntimeError(
            "torch.distributed needs a process for each rank, but this one runs several replicas "
            "in threads, as on TPU v2 and v3. Use xm.optimizer_step and xm's collectives, or SPMD."
        )
    own = job.current().place()
    return own.rank, own.count


def _ordinals(options: Any, count: int) -> list[int]:
    """A launcher's RANK follows the hosts, but a TPU's ordinals follow its chips' coordinates."""
    if isinstance(world := dist.group.WORLD, ProcessGroupXla):
        return world.ordinals
    if dist.is_initialized() or options.group_size != count or job.current().is_dry_run:
        return list(range(count))
    given = exchange.gather("init_process_group", str(options.group_rank).encode())
    return sorted(range(count), key=lambda ordinal: int(given[ordinal]))


def _create(options: Any, _backend_options: Any) -> ProcessGroupXla:
    members = list(options.global_ranks_in_group) or list(range(options.group_size))
    rank, count = _place()
    ordinals = _ordinals(options, count)
    if max(members) >= count or ordinals[members[options.group_rank]] != rank:
        raise ValueError(
            f"the xla backend's rank is the replica's ordinal, here {rank} of {count}, but it was "
            f"given {members[options.group_rank]} of {max(members) + 1}. Pass init_method='xla://'."
        )
    return ProcessGroupXla(options.group_rank, members, options.group_id, ordinals)


def _rendezvous(url: str, timeout: timedelta | None = None, **_: Any) -> Iterator[Any]:
    rank, count = _place()
    store = dist.HashStore() if count == 1 else dist.PrefixStore("c10d", job.current().connect())
    yield store, rank, count


def register() -> None:
    dist.Backend.register_backend("xla", _create, extended_api=True, devices=["xla"])
    dist.register_rendezvous_handler("xla", _rendezvous)
