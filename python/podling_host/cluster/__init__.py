"""The chips of this host, and the other hosts of its job."""
