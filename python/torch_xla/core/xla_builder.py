"""Usually imported as `xb`."""

from podling.compile.jax.calling import call_jax

__all__ = ["call_jax"]
