"""JSON values as JSON Schema sees them: `1.0` is the integer 1, and `true` is not."""

import json
from collections import Counter
from collections.abc import Hashable
from decimal import Decimal
from typing import Any

# A number is an integer or a fraction, so that every value has exactly one kind.
NUMBERS = frozenset({"integer", "fraction"})
STRING, ARRAY, OBJECT = (frozenset({kind}) for kind in ("string", "array", "object"))
ALL_KINDS = NUMBERS | {"null", "boolean", "string", "array", "object"}

Values = dict[Hashable, Any]  # the values of an `enum` or `const`, by `value_key`


class ParsedObject(dict[str, Any]):
    """A parsed JSON object that records its duplicate keys."""

    repeated: frozenset[str] = frozenset()


def as_decimal(number: int | float | Decimal) -> Decimal:
    """The number as it was written, not the nearest double."""
    return Decimal(repr(number)) if isinstance(number, float) else Decimal(number)


def kind_of(value: Any) -> str:
    if isinstance(value, str):
        return "string"
    if value is None or isinstance(value, bool):
        return "null" if value is None else "boolean"
    if isinstance(value, dict | list):
        return "object" if isinstance(value, dict) else "array"
    number = as_decimal(value)
    return "integer" if number == number.to_integral_value() else "fraction"


def value_key(value: Any) -> Hashable:
    """Two values have equal keys exactly if JSON Schema considers them equal."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "boolean", value
    if isinstance(value, list):
        return "array", tuple(map(value_key, value))
    if isinstance(value, dict):
        return frozenset((key, value_key(item)) for key, item in value.items())
    return as_decimal(value)


def read_json(text: str) -> Any:
    """Raises `ValueError` if it is not JSON."""
    try:
        return _DECODER.decode(text)
    except (ArithmeticError, RecursionError) as error:
        raise ValueError("a number is too large, or it is nested too deeply") from error


def _parsed_object(pairs: list[tuple[str, Any]]) -> ParsedObject:
    members = ParsedObject(pairs)
    if len(members) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        members.repeated = frozenset(key for key, count in counts.items() if count > 1)
    return members


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a number")


_DECODER = json.JSONDecoder(
    parse_float=Decimal, parse_int=Decimal, parse_constant=_refuse, object_pairs_hook=_parsed_object
)
