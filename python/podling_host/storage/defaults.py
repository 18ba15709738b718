"""Defaults of `podling.data` that the command, which starts without torch, also shows."""

ENCODING = "utf-8"
SHARD_SIZE = "64MB"
