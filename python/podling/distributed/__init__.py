"""Replicas: starting them, their collectives and the backend of torch.distributed."""
