"""`torch.compile`, `torch_xla.compile`, `podling.capture` and the bridge to JAX."""
