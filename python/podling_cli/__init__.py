"""The `podling` command. It starts without PyTorch."""
