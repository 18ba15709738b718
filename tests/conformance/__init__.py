"""Compares a device with PyTorch's CPU over OpInfo, PyTorch's own catalogue of ops."""
