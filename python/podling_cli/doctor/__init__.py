"""`podling doctor`. The command's own process loads neither PyTorch nor the engine, as either may
be what is broken: `examining` starts `probe`, and only that imports `machine` and `trials`."""
