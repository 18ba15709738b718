"""`podling explain`."""
