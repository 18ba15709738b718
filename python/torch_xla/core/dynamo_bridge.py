"""What `torch.compile(backend="openxla")` calls."""

from podling.compile.dynamo import extract_compiled_graph

__all__ = ["extract_compiled_graph"]
