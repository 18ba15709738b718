"""The torch.distributed backend "xla". Importing torch_xla has already registered it."""

from torch.distributed import new_group as new_xla_process_group

from podling.distributed.process_group import ProcessGroupXla

__all__ = ["ProcessGroupXla", "new_xla_process_group"]
