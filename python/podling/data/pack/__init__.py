"""The parts of `podling pack`."""
