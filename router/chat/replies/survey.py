"""Looks a schema over for what llguidance would crash on, take too long over, or get wrong."""

from dataclasses import dataclass
from typing import Any

# llguidance follows references by native recursion, so a long chain overflows its stack.
MAX_REFERRING = 1000
MAX_PROPERTIES = 1000  # of one object; their cost grows with the square
MAX_PARTS = 10_000
_LARGEST = 2**53 - 1  # it holds numbers as doubles
_UPPER, _LOWER = ("maximum", "exclusiveMaximum"), ("minimum", "exclusiveMinimum")


@dataclass
class Survey:
    """`schema` is the given one, with far bounds drawn in to where they can be enforced."""

    schema: Any = None
    parts: int = 0
    objection: str = ""
    _referring: int = 0

    def _visit(self, value: Any) -> tuple[Any, bool]:
        """Gives a copy, and whether there is a reference in it."""
        if isinstance(value, list):
            pairs = [self._visit(item) for item in value]
            return [item for item, _ in pairs], any(refers for _, refers in pairs)
        if not isinstance(value, dict):
            return value, False
        self.objection = self.objection or _objection(value)
        visited = {key: self._visit(_drawn_in(key, item)) for key, item in value.items()}
        refers = "$ref" in value or any(refers for _, refers in visited.values())
        self.parts, self._referring = self.parts + 1, self._referring + refers
        return {key: item for key, (item, _) in visited.items()}, refers


def survey(schema: Any) -> Survey:
    found = Survey()
    found.schema, _ = found._visit(schema)
    if found.parts > MAX_PARTS:
        found.objection = f"it has over {MAX_PARTS:,} parts"
    elif found._referring > MAX_REFERRING:
        found.objection = f"over {MAX_REFERRING:,} of its parts lead to a `$ref`"
    return found


def _drawn_in(key: str, value: Any) -> Any:
    if isinstance(value, int | float) and abs(value) > _LARGEST:
        if key in _UPPER and value > 0:
            return _LARGEST
        if key in _LOWER and value < 0:
            return -_LARGEST
    return value


def _objection(schema: dict[str, Any]) -> str:
    fields, required, least = map(schema.get, ("properties", "required", "minProperties"))
    if any(
        isinstance(each, dict | list) and len(each) > MAX_PROPERTIES for each in (fields, required)
    ):
        return f"an object has over {MAX_PROPERTIES:,} `properties`"
    if isinstance(least, int) and least > max(
        1, len(required) if isinstance(required, list) else 0
    ):
        return "`minProperties` could be met by repeating a key"
    values = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    if any(isinstance(value, int) and abs(value) > _LARGEST for value in values):
        return "`const` or `enum` has an integer beyond 2^53"
    return ""
