"""The compiler flags that each TPU generation gets, through LIBTPU_INIT_ARGS."""

import mmap
import re

from podling_host.base.environment import variable

_ALL = {
    # With the barrier, replicas that run different programs between collectives hang.
    "xla_tpu_use_enhanced_launch_barrier": "false",
    "xla_latency_hiding_scheduler_rerun": "1",
    # A gather that has become an all-reduce is kept for the backward pass, whatever that costs.
    "xla_tpu_prefer_async_allgather_to_allreduce": "true",
    # This is the compiler's own search for attention, not splash attention.
    "xla_tpu_enable_flash_attention": "false",
}
_ASYNC_GATHER = {"xla_enable_async_all_gather": "true"}
_OVERLAP = _ASYNC_GATHER | {
    "xla_tpu_overlap_compute_collective_tc": "true",
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_COLLECTIVE_FUSION = {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
_V5P = {
    "xla_tpu_enable_async_collective_fusion": "false",  # newer libtpus refuse it on this chip
    "xla_tpu_enable_ag_backward_pipelining": "true",
    "xla_enable_async_collective_permute": "true",
    "xla_tpu_megacore_fusion_allow_ags": "false",
}
_GENERATIONS = {
    "v4": _ASYNC_GATHER,
    "v5e": _OVERLAP | _COLLECTIVE_FUSION,
    "v5p": _OVERLAP | _V5P,
    "v6e": _OVERLAP | _COLLECTIVE_FUSION | {"xla_tpu_scoped_vmem_limit_kib": "98304"},
}

# A flag's name is a C string. Looking behind only after the prefix keeps the search fast.
_IN_LIBRARY = re.compile(rb"xla_(?<!\wxla_)\w+(?=\0)")
_GIVEN = re.compile(r"""(?<![^\s"'])--?(?:no)?(xla_\w+)""")


def _names_in(library: str) -> set[str]:
    try:
        with (
            open(library, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            return {name.decode() for name in _IN_LIBRARY.findall(data)}
    except (OSError, ValueError):  # loading it will say what is wrong
        return set()


def init_args(generation: str, library: str) -> str:
    """The user's flags, after ours that the library has. One that it lacks would abort it."""
    own = variable("LIBTPU_INIT_ARGS") or ""
    given = set(_GIVEN.findall(f"{own} {variable('XLA_FLAGS') or ''}"))
    wanted = _ALL | _GENERATIONS.get(generation, {})
    missing = wanted.keys() - given
    usable = missing and missing & _names_in(library)
    # The last mention of a flag wins, so one in the user's --flagfile does too.
    ours = [f"--{name}={value}" for name, value in wanted.items() if name in usable]
    return " ".join([*ours, own]).strip()
