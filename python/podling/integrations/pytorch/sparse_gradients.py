"""There are no sparse tensors on xla, so a table that asks for a sparse gradient gets it dense."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from podling.distributed import collectives
from podling.integrations.import_hooks import patch
from podling.runtime import ranks
from podling.runtime.devices import is_xla


@dataclass
class _LookedUp:
    """The rows that a sparse gradient would hold, which include those that are zero."""

    rows: torch.Tensor | None = None
    backward_pass: int = -1


_tables = WeakIdKeyDictionary()  # those of a SparseAdam


def _note_rows(ids: torch.Tensor, count: int, padding: int) -> None:
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    table = getattr(node.next_functions[0][0], "variable", None) if node else None
    if table is None or (known := _tables.get(table)) is None:
        return
    rows = ids.new_zeros(count, dtype=torch.bool).index_fill_(0, ids.flatten().long(), True)
    if padding >= 0:
        rows[padding] = False
    backward_pass = torch._C._current_graph_task_id()
    if known.rows is not None and (table.grad is not None or known.backward_pass == backward_pass):
        rows |= known.rows
    known.rows, known.backward_pass = rows, backward_pass


def _as_dense(
    grad: torch.Tensor, ids: torch.Tensor, count: int, padding: int, by_frequency: bool
) -> Any:
    if _tables:
        _note_rows(ids, count, padding)
    return torch.ops.aten.embedding_dense_backward(grad, ids, count, padding, by_frequency)


_library = torch.library.Library("aten", "IMPL")
_library.impl("embedding_sparse_backward", _as_dense, "AutogradXLA")


@patch("torch.nn.parallel", "DistributedDataParallel._build_params_for_reducer")
def _expect_dense(original: Callable[[Any], Any], ddp: Any) -> Any:
    parameters, are_sparse = original(ddp)
    pairs = zip(parameters, are_sparse, strict=True)
    return parameters, [is_sparse and not is_xla(it) for it, is_sparse in pairs]


@patch("torch.optim", "SparseAdam.add_param_group")
def _watch(original: Callable[..., None], optimizer: Any, *arguments: Any, **options: Any) -> None:
    original(optimizer, *arguments, **options)
    for table in optimizer.param_groups[-1]["params"]:
        _tables.setdefault(table, _LookedUp())


def _update(table: torch.Tensor, grad: torch.Tensor, state: Any, group: dict[str, Any]) -> None:
    """Adam, for the rows that were looked up."""
    known = _tables.setdefault(table, _LookedUp())
    rows = grad.reshape(len(grad), -1).ne(0).any(1)
    if known.rows is not None:
        rows, known.rows = rows | known.rows, None
    if ranks.world_size() > 1:  # whose gradients have been averaged
        rows = collectives.all_reduce("or", rows)
    rows = rows.view(-1, *[1] * (grad.dim() - 1))

    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table))
    state["step"] += 1
    mean, square, (beta1, beta2) = state["exp_avg"], state["exp_avg_sq"], group["betas"]
    grad = -grad if group.get("maximize") else grad
    mean.copy_(torch.where(rows, mean.lerp(grad, 1 - beta1), mean))
    square.copy_(torch.where(rows, square.lerp(grad.square(), 1 - beta2), square))
    size = group["lr"] * math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
    table.sub_(torch.where(rows, mean / (square.sqrt() + group["eps"]) * size, 0))


@patch("torch.optim", "SparseAdam.step")
def _step(original: Callable[..., Any], optimizer: Any, closure: Any = None) -> Any:
    own = [(it, group) for group in optimizer.param_groups for it in group["params"] if is_xla(it)]
    if not own:
        return original(optimizer, closure)
    with torch.enable_grad():
        loss = closure() if closure else None
    taken = [(table, table.grad, group) for table, group in own if table.grad is not None]
    try:
        with torch.no_grad():
            for table, grad, group in taken:
                _update(table, grad, optimizer.state[table], group)
                table.grad = None  # so that PyTorch's step takes only other devices' tables
        original(optimizer)
    finally:
        for table, grad, _ in taken:
            table.grad = grad
    return loss
