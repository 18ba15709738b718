"""Files at a local path or in a bucket."""
