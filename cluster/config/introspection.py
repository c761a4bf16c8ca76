"""Inspects the cluster file's types, for error messages, the schema and the reference page."""

from collections.abc import Iterator
from typing import Any

from msgspec import inspect
from msgspec.inspect import Metadata, StructType, Type


def alternatives(type_: Type) -> list[Type]:
    """Flattens unions and annotations into plain types, leaving out None."""
    if isinstance(type_, Metadata):
        return alternatives(type_.type)
    if isinstance(type_, inspect.UnionType):
        return [plain for each in type_.types for plain in alternatives(each)]
    return [] if isinstance(type_, inspect.NoneType) else [type_]


def metadata(type_: Type, name: str) -> Any:
    """Returns a value that `about` or `takes` attached to the type."""
    if not isinstance(type_, Metadata):
        return None
    return ((type_.extra or {}) | (type_.extra_json_schema or {})).get(name)


def find_sections(type_: Type, path: str = "") -> Iterator[tuple[str, StructType]]:
    """Yields every struct at or below `type_`, with a path such as `models[].price`."""
    for each in alternatives(type_):
        if isinstance(each, inspect.ListType):
            yield from find_sections(each.item_type, f"{path}[]")
        elif isinstance(each, inspect.DictType):
            yield from find_sections(each.value_type, f"{path}.NAME")
        elif isinstance(each, StructType):
            yield path, each
            for field in each.fields:
                yield from find_sections(field.type, f"{path}.{field.name}".removeprefix("."))


def describe_type(type_: Type) -> str:
    if words := metadata(type_, "takes"):
        return words
    match type_:
        case Metadata():
            return describe_type(type_.type)
        case inspect.UnionType():
            given = (each for each in type_.types if not isinstance(each, inspect.NoneType))
            return ", or ".join(map(describe_type, given))
        case inspect.LiteralType():
            *others, last = (f"`{value}`" for value in type_.values)
            return f"{', '.join(others)} or {last}"
        case inspect.IntType() | inspect.FloatType():
            return _number(type_)
        case inspect.ListType():
            return _list(type_)
    plain = {inspect.BoolType: "`true` or `false`", inspect.StrType: "text"}
    return plain.get(type(type_), "a mapping")


def _number(type_: inspect.IntType | inspect.FloatType) -> str:
    noun = "a whole number" if isinstance(type_, inspect.IntType) else "a number"
    if type_.le is None:
        return f"{noun}, {type_.ge:,} or more"
    low = f"above {type_.gt:,}, up" if type_.ge is None else f"from {type_.ge:,}"
    return f"{noun} {low} to {type_.le:,}".removesuffix(".0")


def _list(type_: inspect.ListType) -> str:
    length = f" of {type_.min_length} or more" if type_.min_length else ""
    length += f" of up to {type_.max_length}" if type_.max_length else ""
    return f"a list{length}, each {describe_type(type_.item_type)}"
