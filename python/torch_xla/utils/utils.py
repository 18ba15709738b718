"""Usually imported as `xu`."""

from podling._environment import getenv_as
from podling._samples import SampleGenerator

__all__ = ["SampleGenerator", "getenv_as"]
