"""Finds the model that a client names."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TypeVar

_Model = TypeVar("_Model")


def find_model(name: str, models: Mapping[str, _Model]) -> _Model | None:
    """`models` is by name and alias. An exact name wins, then the longest pattern that fits."""
    if name in models:
        return models[name]
    # Only `*` is special, since names such as `claude-opus[1m]` have brackets.
    patterns = [alias for alias in models if "*" in alias]
    fitting = (p for p in patterns if fnmatchcase(name, p.replace("[", "[[]").replace("?", "[?]")))
    best = max(fitting, key=len, default=None)
    return None if best is None else models[best]
