"""Describes a key of the cluster file, for its schema, its reference page and its errors."""

from typing import Annotated

from msgspec import Meta

# This also goes into the JSON Schema, so it must be valid in JavaScript and cannot use flags.
SIZE_PATTERN = r"^\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgtKMGT])([iI]?)([bB]?)|[bB])?\s*$"


def about(meaning: str, *, flag: str = "", default: str = "") -> Meta:
    """`meaning` is Markdown, with links relative to docs/. `default` describes a computed one."""
    return Meta(description=meaning, extra={"flag": flag, "default": default})


def takes(words: str) -> Meta:
    """Describes the valid values in words, where a type or a regex would not help an operator."""
    return Meta(extra={"takes": words})


Size = (
    Annotated[str, Meta(pattern=SIZE_PATTERN), takes("a size such as 512MiB or 8GB")]
    | Annotated[int, Meta(ge=0), takes("a number of bytes")]
)
