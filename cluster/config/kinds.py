"""Reads the sections' types: which keys there are, and what each takes, in an operator's words."""

from collections.abc import Iterator
from typing import Any

from msgspec import inspect
from msgspec.inspect import Metadata, StructType, Type


def choices(kind: Type) -> list[Type]:
    """The plain types that a value may have."""
    if isinstance(kind, Metadata):
        return choices(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [plain for each in kind.types for plain in choices(each)]
    return [] if isinstance(kind, inspect.NoneType) else [kind]


def note(kind: Type, name: str) -> Any:
    """What `about` or `takes` has said."""
    if not isinstance(kind, Metadata):
        return None
    return ((kind.extra or {}) | (kind.extra_json_schema or {})).get(name)


def sections(kind: Type, path: str = "") -> Iterator[tuple[str, StructType]]:
    """Every mapping with fixed keys at or below `kind`, with a path such as `models[].price`."""
    for each in choices(kind):
        if isinstance(each, inspect.ListType):
            yield from sections(each.item_type, f"{path}[]")
        elif isinstance(each, inspect.DictType):
            yield from sections(each.value_type, f"{path}.NAME")
        elif isinstance(each, StructType):
            yield path, each
            for field in each.fields:
                yield from sections(field.type, f"{path}.{field.name}".removeprefix("."))


def in_words(kind: Type) -> str:
    if words := note(kind, "takes"):
        return words
    match kind:
        case Metadata():
            return in_words(kind.type)
        case inspect.UnionType():
            given = (each for each in kind.types if not isinstance(each, inspect.NoneType))
            return ", or ".join(map(in_words, given))
        case inspect.LiteralType():
            *others, last = (f"`{value}`" for value in kind.values)
            return f"{', '.join(others)} or {last}"
        case inspect.IntType() | inspect.FloatType():
            return _number(kind)
        case inspect.ListType():
            return _list(kind)
    plain = {inspect.BoolType: "`true` or `false`", inspect.StrType: "text"}
    return plain.get(type(kind), "a mapping")


def _number(kind: inspect.IntType | inspect.FloatType) -> str:
    noun = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
    if kind.le is None:
        return f"{noun}, {kind.ge:,} or more"
    low = f"above {kind.gt:,}, up" if kind.ge is None else f"from {kind.ge:,}"
    return f"{noun} {low} to {kind.le:,}".removesuffix(".0")


def _list(kind: inspect.ListType) -> str:
    length = f" of {kind.min_length} or more" if kind.min_length else ""
    length += f" of up to {kind.max_length}" if kind.max_length else ""
    return f"a list{length}, each {in_words(kind.item_type)}"
