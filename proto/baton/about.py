"""Describes a key of the cluster file, for its schema, its reference page and its errors."""

from typing import Annotated

from msgspec import Meta

# Python's and JavaScript's regular expressions both read it, and the latter have no flags here.
SIZE_PATTERN = r"^\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgtKMGT])([iI]?)([bB]?)|[bB])?\s*$"


def about(meaning: str, *, flag: str = "", default: str = "") -> Meta:
    """In Markdown, with links from docs/. `default` is for one that the value does not tell."""
    return Meta(description=meaning, extra={"flag": flag, "default": default})


def takes(words: str) -> Meta:
    """What a value should be, where a type or a pattern would tell an operator nothing."""
    return Meta(extra={"takes": words})


Size = (
    Annotated[str, Meta(pattern=SIZE_PATTERN), takes("a size such as 512MiB or 8GB")]
    | Annotated[int, Meta(ge=0), takes("a number of bytes")]
)
