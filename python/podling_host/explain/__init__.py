"""Why a job is slow, from what podling.diagnostics has observed. It needs no PyTorch."""
