"""Connects Podling to PyTorch and other libraries. No other package patches them."""
