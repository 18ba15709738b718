"""The torch.distributed backend "xla". Importing torch_xla has already registered it."""

from podling.distributed.process_group import ProcessGroupXla

__all__ = ["ProcessGroupXla"]
