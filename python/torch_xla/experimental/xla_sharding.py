"""The old name of `torch_xla.distributed.spmd`."""

from torch_xla.distributed.spmd import *  # noqa: F403
