from podling.compile.regions import eager_mode, eager_mode_context, is_eager_mode
from torch_xla._submodules import alias, on_demand

__getattr__ = on_demand(__name__)
alias(__name__, "eager")
# Programs import these for what they register, which `import torch_xla` has done.
alias(__name__, "dynamo_mark_sharding", "dynamo_set_buffer_donor", "pjrt_backend")

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]
