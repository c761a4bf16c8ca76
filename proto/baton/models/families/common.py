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
        return msgspec.convert(given(raw), kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(str(error)) from None


def given(raw: Config) -> Config:
    return {key: value for key, value in raw.items() if value is not None}


def section(raw: Config, key: str) -> Config:
    if not isinstance(raw.get(key), dict):
        raise SetupError(f"{key} is missing" if raw.get(key) is None else f"{key} is no mapping")
    return raw[key]
