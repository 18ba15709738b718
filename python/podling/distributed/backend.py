"""Registers the torch.distributed backend "xla", whose ranks are the replicas, in any order."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from podling import _engine
from podling.distributed import exchange
from podling.distributed.process_group import ProcessGroupXla
from podling.job import job
from podling.runtime import ranks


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
    for scheme in ("xla", "pjrt"):
        dist.register_rendezvous_handler(scheme, _rendezvous)
