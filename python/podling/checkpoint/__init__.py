"""Sharded checkpoints in the format of torch.distributed.checkpoint. See docs/checkpoints.md."""
