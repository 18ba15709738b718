"""Usually imported as `xu`."""

from podling_host.base.environment import getenv_as
from torch_xla._internal.samples import SampleGenerator

__all__ = ["SampleGenerator", "getenv_as"]
