"""Rewrites `not` as a union of the ways in which a value can violate a schema."""

from collections.abc import Iterator
from typing import Any

from router.chat.schemas.json_values import ALL_KINDS, ARRAY, NUMBERS, OBJECT, STRING
from router.chat.schemas.schema import DEPENDENCIES, NOTHING, REFERENCES, Schema

_Keywords = dict[str, Any]

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_SIZES = {"Length": STRING, "Items": ARRAY, "Properties": OBJECT}
# A grammar cannot enforce the negation of these keywords, so any value of their kind is allowed.
_WITHOUT_OPPOSITE = {
    "multipleOf": NUMBERS,
    **dict.fromkeys(("prefixItems", "items", "uniqueItems", "contains", "unevaluatedItems"), ARRAY),
    **dict.fromkeys(("patternProperties", "additionalProperties", "propertyNames"), OBJECT),
    **dict.fromkeys(("unevaluatedProperties", *DEPENDENCIES), OBJECT),
    **dict.fromkeys(("oneOf", "if"), ALL_KINDS),
}


class Negator:
    """Negated schemas use three internal keywords: `notEnum`, `notPattern` and `unenforced`."""

    def __init__(self) -> None:
        self._negated: dict[tuple[Schema, str], Schema] = {}

    def negate(self, schema: Schema, path: str) -> Schema:
        """The result is cached, so that a recursive schema has finitely many negations."""
        if (schema, path) not in self._negated:
            self._negated[schema, path] = Schema(path, {"not": schema}, is_derived=True)
        return self._negated[schema, path]

    def violations(self, schema: Schema, path: str) -> list[Schema]:
        return [
            Schema(path, keywords, is_derived=True)
            for keyword, given in schema.keywords.items()
            for keywords in self._opposites(keyword, given, path)
        ]

    def _opposites(self, keyword: str, given: Any, path: str) -> Iterator[_Keywords]:
        if keyword in REFERENCES:
            yield {"not": given}
        elif keyword == "allOf":
            yield from ({"not": inner} for inner in given)
        elif keyword == "anyOf":
            yield {"allOf": [self.negate(inner, path) for inner in given]}
        elif keyword == "not":
            yield {"allOf": [given]}
        elif keyword == "required":
            yield from ({"type": OBJECT, "properties": {key: NOTHING}} for key in given)
        elif keyword == "properties":
            for key, inner in given.items():
                negated = {key: self.negate(inner, path)}
                if inner.keywords:
                    yield {"type": OBJECT, "required": [key], "properties": negated}
        elif opposite := _opposite(keyword, given):
            yield opposite


def _opposite(keyword: str, given: Any) -> _Keywords | None:
    if keyword == "type":
        return {"type": ALL_KINDS - given}
    if keyword in ("enum", "const"):
        return {"notEnum": given}
    if keyword in ("pattern", "format"):
        return {"type": STRING, "notPattern": given}
    if keyword in _OPPOSITE_BOUNDS:
        return {"type": NUMBERS, _OPPOSITE_BOUNDS[keyword]: given}
    if keyword in _WITHOUT_OPPOSITE:
        return {"type": _WITHOUT_OPPOSITE[keyword], "unenforced": True}
    if kinds := _SIZES.get(size := keyword[3:]):
        if keyword.startswith("max"):
            return {"type": kinds, f"min{size}": given + 1}
        return {"type": kinds, f"max{size}": given - 1} if given else None
    return None
