"""The script's side of `podling fit`. `recording` gives the engine a `client` that keeps only
shapes and has a `compiler` in a process of its own. What happens goes into a `journal`."""
