"""Finds a misspelt key, where to ignore it would silently drop a schema."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from router.errors import invalid

_LONGEST_KEY = 32


def check_spelling(given: Mapping[str, Any], known: Collection[str], field: str) -> None:
    """Refuses a key that is nearly one of `known`, unless that one is given too."""
    missing = [name for name in known if name not in given]
    for key in given:
        if key in known or len(key) > _LONGEST_KEY or key.startswith("$"):
            continue
        for meant in get_close_matches(key.lower(), missing, n=1, cutoff=0.8):
            raise invalid(
                field, f"it has the unknown key {key!r}, which should probably be `{meant}`"
            )
