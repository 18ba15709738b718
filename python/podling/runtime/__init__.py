"""The device `xla`: its plugin, its steps, its generators and its metrics."""
