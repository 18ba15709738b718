"""Why a job is slow, from what podling._diagnostics has observed. It needs no PyTorch."""
