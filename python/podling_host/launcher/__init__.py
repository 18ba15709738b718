"""`podling run`: one command on every host of a cluster."""
