"""JAX would load the CUDA plugin that Podling uses, and register its own handlers there."""

from podling.compile.jax import importing


def _skip_plugins() -> None:
    from jax._src import xla_bridge

    xla_bridge._plugins_registered = True


importing.on_first_use.append(_skip_plugins)
