"""Counts of bytes, as people read and write them."""

import re

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def size_text(
    count: float, step: int = 1024, units: tuple[str, ...] = ("B", "KiB", "MiB", "GiB")
) -> str:
    for unit in units[:-1]:
        if count < step:
            return f"{count:.4g} {unit}"
        count /= step
    return f"{count:.4g} {units[-1]}"


def decimal_size(count: float) -> str:
    """In the units of disks and buckets."""
    return size_text(count, 1000, ("bytes", "kB", "MB", "GB", "TB"))


def parse_size(what: str, size: int | float | str) -> int:
    found = _SIZE.fullmatch(size if isinstance(size, str) else f"{size:.0f}")
    if not found or float(found[1]) == 0:
        raise ValueError(f"{what}: expected a size such as 500MB or 20GB, but got {size!r}.")
    power = " kmgt".index((found[2] or " ").lower())
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)
