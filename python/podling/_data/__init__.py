"""The parts of `podling.data`."""
