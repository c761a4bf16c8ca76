"""Helpers for the family files, whose Structs use the key names and defaults of transformers."""

from typing import Annotated, Any, TypeVar

import msgspec

from baton.errors import SetupError

Config = dict[str, Any]  # the content of `config.json`, or of one of its sections
Size = Annotated[int, msgspec.Meta(ge=1)]
Count = Annotated[int, msgspec.Meta(ge=0)]
_Kind = TypeVar("_Kind")


def convert(raw: Config, kind: type[_Kind]) -> _Kind:
    """A key that is null gets its default."""
    try:
        return msgspec.convert({k: v for k, v in raw.items() if v is not None}, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(str(error)) from None
