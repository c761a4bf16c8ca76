"""Takes out of a malformed schema what cannot be followed, in a way that only widens it."""

from collections import defaultdict

from router.chat.schemas.schema import DEPENDENCIES, REFERENCES, Schema

MAX_CHAIN = 64  # of schemas that apply one another to the same value

_IN_PLACE = {*REFERENCES, *DEPENDENCIES, "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
# Each of these applies to what another keyword leaves, and would take over its part too.
_LEFT_BY = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}


def cut_chains(schemas: list[Schema]) -> list[tuple[Schema, str]]:
    """Drops keywords whose references loop or run on, so that recursion can follow the rest."""
    heights: dict[Schema, int] = {}
    dropped = []

    def height(schema: Schema, level: int) -> int:
        if schema in heights or level > MAX_CHAIN:
            return heights.get(schema, MAX_CHAIN)
        heights[schema], own = MAX_CHAIN, 0  # which is what a loop back to it will find
        for keyword in [keyword for keyword in schema.keywords if keyword in _IN_PLACE]:
            below = max((height(inner, level + 1) for inner in schema.under(keyword)), default=0)
            if below < MAX_CHAIN:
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
    """Drops the keywords that would forbid more now that others are gone, and gives their places.

    `damaged` has the place of each schema that lost a keyword, with that keyword.
    """
    widened = _leading_to(schemas, {place for place, _ in damaged})
    dropped = []
    for schema in (schema for schema in schemas if schema in widened):
        keywords = ["unevaluatedProperties", "unevaluatedItems"]
        keywords += [left for key, left in _LEFT_BY.items() if (schema.place, key) in damaged]
        keywords += [key for key in ("not", "if", "oneOf") if widened & set(schema.under(key))]
        keywords += ["maxContains"] * (schema.get("contains") in widened)
        for keyword in keywords:
            if (given := schema.keywords.pop(keyword, None)) is None:
                continue
            dropped.append(schema.place_of(keyword))
            if keyword == "oneOf":
                any_of = Schema(dropped[-1], {"anyOf": given}, is_derived=True)
                schema.keywords["allOf"] = [*schema.get("allOf", ()), any_of]
    return dropped


def _leading_to(schemas: list[Schema], places: set[str]) -> set[Schema]:
    users = defaultdict(set)
    for schema in schemas:
        for keyword in schema.keywords:
            for inner in schema.under(keyword):
                users[inner].add(schema)
    found = {schema for schema in schemas if schema.place in places}
    for schema in (queue := list(found)):
        queue += users[schema] - found
        found |= users[schema]
    return found
