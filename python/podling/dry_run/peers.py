"""In a dry run this process is the first replica, and the others say whatever it says."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import distributed as ddp

from podling.distributed import exchange, process_group, replica_processes
from podling.dry_run.targets import Target
from podling.job import job
from podling.runtime import plugins
from podling.runtime.devices import is_xla


def _run_here(run: Callable[..., None], work: Any, *_: Any) -> None:
    run(*(work if isinstance(work, tuple) else work._work))


def _keep_bookkeeping_off_the_device(group: Any) -> None:
    """Objects and DDP's buckets travel as integers, which would come back as placeholders."""
    broadcast, gathered = group.broadcast, group._gathered

    def broadcast_floats(self: Any, tensors: list[torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        if any(is_xla(it) and it.is_floating_point() for it in tensors):
            return broadcast(self, tensors, *args, **kwargs)
        return process_group._recorded(tensors)

    def gather_on_device(self: Any, tensor: torch.Tensor) -> Any:
        return gathered(self, tensor) if is_xla(tensor) else torch.stack([tensor] * self.size())

    group.broadcast, group._gathered = broadcast_floats, gather_on_device
    ddp._verify_param_shape_across_processes = lambda *_, **__: None


def play_all(target: Target) -> None:
    store = dist.HashStore()
    job.connect = lambda: store
    exchange._all_gather = lambda message, members: [message] * len(members)
    plugins.host = lambda: plugins.Host(target.devices_per_host, target.devices_per_host)
    replica_processes.run = _run_here  # type: ignore[assignment]
    _keep_bookkeeping_off_the_device(process_group.ProcessGroupXla)
