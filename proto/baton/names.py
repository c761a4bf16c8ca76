"""Finds the model that a request names, by name, alias or wildcard alias."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

_Model = TypeVar("_Model")


def find_model(name: str, models: Mapping[str, _Model]) -> _Model | None:
    """`models` is keyed by name and alias. An exact match wins, then the longest pattern."""
    if name in models:
        return models[name]
    # Only `*` is special, since names such as `claude-opus[1m]` have brackets.
    patterns = [alias for alias in models if "*" in alias]
    matches = (p for p in patterns if fnmatchcase(name, p.replace("[", "[[]").replace("?", "[?]")))
    best = max(matches, key=len, default=None)
    return None if best is None else models[best]
