"""Spreads an unchanged model over all devices, by a plan."""
