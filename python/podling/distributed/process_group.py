"""A torch.distributed process group of replicas."""

# PyTorch's stubs describe overloads that its Python backends do not have.
# mypy: disable-error-code="override, assignment"

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._C._distributed_c10d import _create_work_from_future

from podling import _engine
from podling.distributed import collectives, exchange
from podling.distributed.transfers import Transfer
from podling.job import job
from podling.runtime import ranks
from podling.runtime.devices import is_xla

Tensors = list[torch.Tensor]

_ops = torch.ops.podling
_Op = dist.ReduceOp
_PREMULTIPLIED = _Op.RedOpType.PREMUL_SUM  # type: ignore[attr-defined]
_REDUCTIONS = [
    (_Op.SUM, "sum"),
    (_Op.AVG, "sum"),
    (_PREMULTIPLIED, "sum"),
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


class _TransferWork(dist.Work):
    def __init__(self, transfer: Transfer, tensors: Tensors, ordinals: list[int]) -> None:
        super().__init__()
        self._transfer, self._tensors, self._ordinals = transfer, tensors, ordinals

    def wait(self, timeout: Any = None) -> bool:
        self._transfer.wait()
        return True

    def is_completed(self) -> bool:
        return self._transfer.is_paired() and self.wait()

    is_success = is_completed

    def _source_rank(self) -> int:
        return self._ordinals.index(self._transfer.wait())

    source_rank = _source_rank

    def result(self) -> Tensors:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        return _recorded(self.result()).get_future()


def _all_groups(members: Sequence[int], count: int) -> list[list[int]]:
    """`members` and its translations, if they tile the ranks. Then ranks that each call their own
    group, as along a mesh's axis, record the same op, and a whole step can be one program."""
    offsets = [member - min(members) for member in members]
    free, groups = set(range(count)), []
    while free and free.issuperset(group := [min(free) + offset for offset in offsets]):
        groups.append(group)
        free.difference_update(group)
    if not free and list(members) in groups:
        return groups
    # A dry run compiles for all ranks, and XLA wants each in a group.
    rest = [it for it in range(count) if it not in members and job.current().is_dry_run]
    return [list(members), *(rest[i : i + len(members)] for i in range(0, len(rest), len(members)))]


def _on_device(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if is_xla(tensor) else tensor.detach().to("xla")


def _op_of(options: Any) -> Any:
    return _Op.SUM if options is None else getattr(options, "reduceOp", options)


def _term(tensor: torch.Tensor, options: Any) -> torch.Tensor:
    """What this rank gives to a reduction."""
    op, own = _op_of(options), _on_device(tensor)
    return own * op.__getstate__()[1] if op == _PREMULTIPLIED else own


def _padded(parts: Sequence[torch.Tensor], length: int | None = None) -> torch.Tensor:
    """A row for each, as XLA exchanges only parts of one size."""
    length = max(part.numel() for part in parts) if length is None else length
    rows = [_on_device(part).reshape(-1) for part in parts]
    return torch.stack(
        [F.pad(it, (0, length - len(it))) if len(it) < length else it for it in rows]
    )


def _fill(outputs: Sequence[torch.Tensor], results: Iterable[torch.Tensor]) -> Any:
    for output, result in zip(outputs, results, strict=True):
        output.detach().copy_(result.reshape(output.shape))
    return _recorded(list(outputs))


def _fill_from_rows(outputs: Sequence[torch.Tensor], rows: torch.Tensor) -> Any:
    return _fill(outputs, (row[: it.numel()] for it, row in zip(outputs, rows, strict=True)))


def _give(tensors: Tensors) -> Any:
    """For a rank that receives nothing. The root waits for it, to read into its CPU tensors."""
    if not all(is_xla(tensor) for tensor in tensors):
        _engine.flush()
    return _recorded(tensors)


class ProcessGroupXla(dist.ProcessGroup):
    """Its collectives are compiled into the step. CPU tensors travel through the device."""

    supports_coalescing = supports_splitting = False
    # With none, PyTorch keeps objects on the CPU, and runs no collective on a thread of its own.
    _device_types: Sequence[torch.device] = ()

    def __init__(self, rank: int, members: Sequence[int], name: str, ordinals: list[int]) -> None:
        super().__init__(rank, len(members))
        self.ordinals = ordinals  # of each rank of the default group
        self._members = [ordinals[rank] for rank in members]
        self._translations = [
            [ordinals[rank] for rank in group] for group in _all_groups(members, len(ordinals))
        ]
        self._name = self._description = name

    def getBackendName(self) -> str:
        return "xla"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _groups(self) -> tuple[list[list[int]], bool]:
        """The last arguments of each collective."""
        if ranks.is_spmd() and self.size() > 1:
            raise NotImplementedError(
                "under SPMD the compiler adds the collectives, and the xla backend has only "
                "barrier(). Use the gloo backend to exchange data between hosts."
            )
        if not ranks.replicated():
            return [[0]], False
        return self._translations, self.size() < len(self.ordinals)

    def _reduction(self, options: Any) -> tuple[str, float | None]:
        op = _op_of(options)
        for known, name in _REDUCTIONS:
            if op == known:
                return name, 1 / self.size() if known == _Op.AVG else None
        raise NotImplementedError(f"the xla backend has no reduction {op}")

    def _reduced(self, tensors: Tensors, options: Any) -> Tensors:
        arguments = *self._reduction(options), *self._groups()
        copies = [_term(tensor, options).clone() for tensor in tensors]
        collectives.update(copies, lambda alike: _ops.all_reduce(alike, *arguments))
        return copies

    def _gathered(self, tensor: torch.Tensor) -> torch.Tensor:
        if job.current().is_dry_run and not is_xla(tensor):  # it would come back as a placeholder
            return torch.stack([tensor] * self.size())
        return _ops.all_gather(_on_device(tensor).unsqueeze(0), 0, *self._groups())

    def _scattered(self, tensor: torch.Tensor, options: Any) -> torch.Tensor:
        rows = _term(tensor, options).reshape(self.size(), tensor.numel() // self.size())
        return _ops.reduce_scatter(rows, *self._reduction(options), 0, *self._groups())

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
        groups = self._groups()
        roots = [group[0 if options is None else options.rootRank] for group in groups[0]]
        copies = [_on_device(tensor).clone() for tensor in tensors]
        collectives.update(copies, lambda alike: _ops.broadcast(alike, roots, *groups))
        return _fill(tensors, copies)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, options: Any = None) -> Any:
        for parts, tensor in zip(outputs, inputs, strict=True):
            length = max(part.numel() for part in parts)
            if tensor.numel() != parts[self.rank()].numel():
                raise ValueError(
                    f"all_gather: this rank gives the shape {list(tensor.shape)}, but its place in "
                    f"the list has {list(parts[self.rank()].shape)}."
                )
            own = tensor.reshape(-1) if tensor.numel() == length else _padded([tensor], length)[0]
            _fill_from_rows(parts, self._gathered(own))
        return _recorded(outputs)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, _: Any = None) -> Any:
        return self.allgather([list(parts) for parts in zip(*outputs, strict=True)], inputs)

    def all_gather_single(self, output: Any, tensor: Any, options: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, _: Any = None) -> Any:
        return _fill(outputs, map(self._gathered, inputs))

    def gather(self, outputs: list[Tensors], inputs: Tensors, options: Any = None) -> Any:
        gathered = self._gathered(inputs[0])
        return _fill(outputs[0], gathered) if outputs and outputs[0] else _give(inputs)

    def gather_single(self, output: Any, tensor: Any, options: Any) -> Any:
        gathered = self._gathered(tensor)
        return _fill([output], [gathered]) if self.rank() == options.rootRank else _give([tensor])

    def scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any = None) -> Any:
        parts = inputs[0] if inputs and inputs[0] else outputs * self.size()
        return _fill(outputs, [self._swapped(_padded(parts))[options.rootRank]])

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], options: Any = None) -> Any:
        for output, parts in zip(outputs, inputs, strict=True):
            _fill_from_rows([output], self._scattered(_padded(parts), options))
        return _recorded(outputs)

    reduce_scatter_coalesced = reduce_scatter

    def reduce_scatter_single(self, output: Any, tensor: Any, options: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [tensor], options)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, options: Any = None
    ) -> Any:
        return _fill(outputs, (self._scattered(tensor, options) for tensor in inputs))

    def _swapped(self, tensor: torch.Tensor) -> torch.Tensor:
        return _ops.all_to_all(_on_device(tensor), 0, 0, *self._groups())

    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Any = None) -> Any:
        """Only the hosts together know the largest part."""
        # A read, which cuts nothing: no replay may skip the exchange.
        torch.zeros(1).to("xla").cpu()
        own = json.dumps([[it.numel() for it in parts] for parts in (inputs, outputs)]).encode()
        said = exchange.gather("all_to_all", own, self._members)
        order = sorted(self._members)
        sent, expected = zip(
            *(json.loads(said[order.index(it)]) for it in self._members), strict=True
        )
        for source, target in itertools.product(range(self.size()), repeat=2):
            if sent[source][target] != expected[target][source] and not job.current().is_dry_run:
                raise ValueError(
                    f"all_to_all: rank {source} sends {sent[source][target]} elements to rank "
                    f"{target}, which expects {expected[target][source]}."
                )
        sizes = set(itertools.chain(*sent, *expected))
        # Sizes that differ also change from step to step, as those of experts do.
        length = max(sizes) if len(sizes) == 1 else 1 << (max(sizes) - 1).bit_length()
        if length == 0:
            return _recorded(outputs)
        return _fill_from_rows(outputs, self._swapped(_padded(inputs, length)))

    def all_to_all_single(
        self, output: Any, tensor: Any, received: list[int], sent: list[int], options: Any = None
    ) -> Any:
        if not received and not sent:
            return _fill([output], [self._swapped(tensor)])

        def parts(whole: torch.Tensor, sizes: list[int]) -> Tensors:
            return list(whole.detach().split(sizes or [len(whole) // self.size()] * self.size()))

        self.alltoall(parts(output, received), parts(tensor, sent))
        return _recorded([output])

    # Their names in earlier releases of PyTorch.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _start_coalescing(self, device: torch.device) -> None:
        pass

    def _end_coalescing(self, device: torch.device) -> Any:
        return _recorded([])

    def barrier(self, options: Any = None, opts: Any = None) -> Any:
        exchange.rendezvous("torch.distributed.barrier", b"", self._members)
        return _recorded([])

    def _transfer(self, tensors: Tensors, is_send: bool, rank: int | None, tag: int) -> Any:
        self._groups()
        peer = None if rank is None else self._members[rank]
        other = "any rank" if peer is None else f"rank {self.ordinals.index(peer)}"
        label = f"{'to' if is_send else 'from'} {other}" + (f" with tag {tag}" if tag else "")
        transfer = Transfer(tensors[0], is_send, peer, f"{self._name}/{tag}", label)
        return _TransferWork(transfer, tensors, self._members)

    def send(self, tensors: Tensors, target: int, tag: int = 0) -> Any:
        return self._transfer(tensors, True, target, tag)

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Any:
        return self._transfer(tensors, False, source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Any:
        return self._transfer(tensors, False, None, tag)
