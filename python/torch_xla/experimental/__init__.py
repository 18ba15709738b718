from podling._regions import eager_mode, eager_mode_context, is_eager_mode
from podling._submodules import on_demand

__getattr__ = on_demand(__name__)

__all__ = ["eager_mode", "eager_mode_context", "is_eager_mode"]
