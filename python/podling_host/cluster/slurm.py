"""The step of `srun` that this process is a task of."""

import itertools
import re
from collections.abc import Iterator

from podling_host.base.environment import variable, whole_number

_MOST_HOSTS = 65536
# Below the ports that Linux gives to outgoing connections.
_PORTS = range(20000, 32768)
# Slurm numbers its batch, extern and interactive steps from here.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def _numbers(ranges: str) -> Iterator[str]:
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers = range(int(first), int(last or first) + 1)
        if not 0 < len(numbers) <= _MOST_HOSTS:
            raise ValueError(span)
        yield from (str(number).zfill(len(first)) for number in numbers)


def _names(hostlist: str) -> Iterator[str]:
    for pattern in re.split(r",(?![^\[]*\])", hostlist):
        parts = re.split(r"\[([^\[\]]*)\]", pattern.strip())
        if not pattern.strip() or set("[]") & set("".join(parts)):
            raise ValueError(pattern)
        choices = (_numbers(part) if i % 2 else [part] for i, part in enumerate(parts))
        yield from map("".join, itertools.product(*choices))


def expand(hostlist: str) -> tuple[str, ...]:
    """a[08-10],b is a08, a09, a10 and b."""
    try:
        names = tuple(itertools.islice(_names(hostlist), _MOST_HOSTS + 1))
    except ValueError:
        names = ()
    if not 0 < len(names) <= _MOST_HOSTS:
        raise RuntimeError(
            f"SLURM_STEP_NODELIST is {hostlist!r}, but must be a list such as a[1-4,7],b of at "
            f"most {_MOST_HOSTS} hosts."
        )
    return names


def _step() -> int:
    return whole_number("SLURM_STEP_ID", 0, most=2**32)


def hosts() -> tuple[str, ...]:
    """None in a batch script or an interactive shell, where a command runs only once."""
    hostlist = variable("SLURM_STEP_NODELIST")
    if not hostlist or variable("SLURM_PTY_PORT") or _step() >= _FIRST_SPECIAL_STEP:
        return ()
    return expand(hostlist)


def port() -> int:
    """Steps that share a node need different ones."""
    return _PORTS[(whole_number("SLURM_JOB_ID", 0, most=2**32) * 101 + _step()) % len(_PORTS)]


def process() -> tuple[int, int, int, int] | None:
    """Rank, count, local rank and local count, if the step has several tasks on a node."""
    nodes = len(hosts())
    count = whole_number("SLURM_STEP_NUM_TASKS", 0)
    if not nodes or count <= nodes:
        return None
    spread = variable("SLURM_STEP_TASKS_PER_NODE") or f"{count // nodes}(x{nodes})"
    counts = {entry.partition("(")[0] for entry in spread.split(",")}
    if count % nodes or counts != {str(count // nodes)}:
        raise RuntimeError(
            f"srun has spread {count} tasks unevenly over {nodes} nodes, but each node must run "
            "the same number. Give it --ntasks-per-node."
        )
    # Not SLURM_PROCID: a cyclic distribution would not keep a node's ranks together.
    each = count // nodes
    local_rank = whole_number("SLURM_LOCALID", 0, most=each - 1)
    node = whole_number("SLURM_NODEID", 0, most=nodes - 1)
    return node * each + local_rank, count, local_rank, each
