"""PyTorch on XLA devices. Importing it adds the device `xla`, which starts at its first use."""

from podling._installation import check_installation

__version__ = check_installation()

from podling._fallback import FallbackWarning
from podling._integration import install

install()

__all__ = ["FallbackWarning", "__version__"]
