"""Restates `not` as a choice between the ways in which a value can break a schema."""

from collections.abc import Iterator
from typing import Any

from router.chat.schemas.schema import DEPENDENCIES, NOTHING, REFERENCES, Schema
from router.chat.schemas.values import ALL_KINDS, ARRAY, NUMBERS, OBJECT, STRING

_Keywords = dict[str, Any]

_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_SIZES = {"Length": STRING, "Items": ARRAY, "Properties": OBJECT}
# These have no opposite that a grammar holds, so any value of their kind may be breaking them.
_WITHOUT_OPPOSITE = {
    "multipleOf": NUMBERS,
    **dict.fromkeys(("prefixItems", "items", "uniqueItems", "contains", "unevaluatedItems"), ARRAY),
    **dict.fromkeys(("patternProperties", "additionalProperties", "propertyNames"), OBJECT),
    **dict.fromkeys(("unevaluatedProperties", *DEPENDENCIES), OBJECT),
    **dict.fromkeys(("oneOf", "if"), ALL_KINDS),
}


class Negations:
    """Its schemas have three keywords of their own: `notEnum`, `notPattern` and `unenforced`."""

    def __init__(self) -> None:
        self._negated: dict[tuple[Schema, str], Schema] = {}

    def of(self, schema: Schema, place: str) -> Schema:
        """Always the same object, so that a recursive schema has finitely many negations."""
        if (schema, place) not in self._negated:
            self._negated[schema, place] = Schema(place, {"not": schema}, is_derived=True)
        return self._negated[schema, place]

    def ways_to_break(self, schema: Schema, place: str) -> list[Schema]:
        return [
            Schema(place, keywords, is_derived=True)
            for keyword, given in schema.keywords.items()
            for keywords in self._opposites(keyword, given, place)
        ]

    def _opposites(self, keyword: str, given: Any, place: str) -> Iterator[_Keywords]:
        if keyword in REFERENCES:
            yield {"not": given}
        elif keyword == "allOf":
            yield from ({"not": inner} for inner in given)
        elif keyword == "anyOf":
            yield {"allOf": [self.of(inner, place) for inner in given]}
        elif keyword == "not":
            yield {"allOf": [given]}
        elif keyword == "required":
            yield from ({"type": OBJECT, "properties": {key: NOTHING}} for key in given)
        elif keyword == "properties":
            for key, inner in given.items():
                negated = {key: self.of(inner, place)}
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
