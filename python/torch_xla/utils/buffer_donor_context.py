"""A switch that changes nothing: a result always takes over the memory of what it replaces."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def alias_with_buffer_donor_config(should_alias: bool = True) -> Iterator[bool]:
    yield True
