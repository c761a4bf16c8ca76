"""Removes the unusable parts of a malformed schema, so that it only ever allows more values."""

from collections import defaultdict

from router.chat.schemas.schema import DEPENDENCIES, REFERENCES, Schema

MAX_REF_DEPTH = 64  # nested subschemas that apply to the same value

_IN_PLACE = {*REFERENCES, *DEPENDENCIES, "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
# The keyword on the right applies to whatever the one on the left does not cover, so it would
# forbid more if the left one were dropped.
_FALLBACKS = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}


def cut_ref_loops(schemas: list[Schema]) -> list[tuple[Schema, str]]:
    """Drops keywords whose references loop or nest too deeply, so that later stages can recurse."""
    heights: dict[Schema, int] = {}
    dropped = []

    def height(schema: Schema, level: int) -> int:
        if schema in heights or level > MAX_REF_DEPTH:
            return heights.get(schema, MAX_REF_DEPTH)
        heights[schema], own = MAX_REF_DEPTH, 0  # a loop back to this schema will see the maximum
        for keyword in [keyword for keyword in schema.keywords if keyword in _IN_PLACE]:
            inner = schema.subschemas(keyword)
            below = max((height(each, level + 1) for each in inner), default=0)
            if below < MAX_REF_DEPTH:
                own = max(own, below + 1)
            else:
                del schema.keywords[keyword]
                dropped.append((schema, keyword))
        heights[schema] = own
        return own

    for schema in schemas:
        height(schema, 0)
    return dropped


def drop_dependents(schemas: list[Schema], damaged: set[tuple[str, str]]) -> list[str]:
    """Drops the keywords that would forbid more now that others are gone, and returns their paths.

    `damaged` has a (schema path, keyword) pair for each keyword that was already dropped.
    """
    widened = _ancestors(schemas, {path for path, _ in damaged})
    dropped = []
    for schema in (schema for schema in schemas if schema in widened):
        keywords = ["unevaluatedProperties", "unevaluatedItems"]
        keywords += [rest for key, rest in _FALLBACKS.items() if (schema.path, key) in damaged]
        keywords += [key for key in ("not", "if", "oneOf") if widened & set(schema.subschemas(key))]
        keywords += ["maxContains"] * (schema.get("contains") in widened)
        for keyword in keywords:
            if (given := schema.keywords.pop(keyword, None)) is None:
                continue
            dropped.append(schema.path_of(keyword))
            if keyword == "oneOf":
                any_of = Schema(dropped[-1], {"anyOf": given}, is_derived=True)
                schema.keywords["allOf"] = [*schema.get("allOf", ()), any_of]
    return dropped


def _ancestors(schemas: list[Schema], paths: set[str]) -> set[Schema]:
    users = defaultdict(set)
    for schema in schemas:
        for keyword in schema.keywords:
            for inner in schema.subschemas(keyword):
                users[inner].add(schema)
    found = {schema for schema in schemas if schema.path in paths}
    for schema in (queue := list(found)):
        queue += users[schema] - found
        found |= users[schema]
    return found
