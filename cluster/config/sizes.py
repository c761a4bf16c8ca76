"""Parses and formats sizes in bytes."""

import re
from decimal import Decimal

from baton.about import SIZE_PATTERN
from baton.errors import SetupError


def parse_size(size: str | int, setting: str = "kv_memory") -> int:
    """512MiB and 512M are binary, as in `free` and Docker; 512MB is decimal."""
    found = re.match(SIZE_PATTERN, str(size))
    if not found:
        raise SetupError(f"{setting} should be a size such as 512MiB or 2GiB, not {size!r}.")
    number, prefix, binary, suffix = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1000 if suffix and not binary else 1024) ** power)


def show_size(size: float) -> str:
    unit, scale = ("GiB", 1 << 30) if size >= 1 << 30 else ("MiB", 1 << 20)
    return f"{size / scale:.1f} {unit}" if size >= 1 << 20 else f"{size / 1024:.1f} KiB"
