"""What Podling does on a host without PyTorch."""
