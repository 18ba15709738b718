from podling.compile.regions import eager_mode, eager_mode_context, is_eager_mode
from torch_xla._submodules import on_demand

__getattr__ = on_demand(__name__)

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]
