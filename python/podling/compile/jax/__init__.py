"""JAX as a library of kernels: its functions are lowered to StableHLO, which a step calls.

`exporting`, `linking`, `splash`, `megablox` and `tracing` import JAX, so the other modules import
them only after `importing.require`.
"""
