"""Where torch_xla 2.0 had `runtime`."""

from torch_xla.core.xla_model import broadcast_master_param as broadcast_master_param
from torch_xla.core.xla_model import rendezvous as rendezvous
from torch_xla.core.xla_model import xla_device as xla_device
from torch_xla.distributed.xla_multiprocessing import spawn as spawn
from torch_xla.runtime import *  # noqa: F403
