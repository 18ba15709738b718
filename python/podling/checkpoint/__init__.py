"""Sharded checkpoints in torch.distributed.checkpoint's format. See docs/guide/checkpoints.md."""
