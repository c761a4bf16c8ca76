"""Finds which keys an object may have beyond those that it names, and their values' schemas."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.cases import Case
from router.chat.schemas.patterns import Pattern
from router.chat.schemas.scalars import Scalars
from router.chat.schemas.schema import ANYTHING, NOTHING, Schema
from router.chat.schemas.strings import ANY_STRING, Strings

_MAX_PATTERNS = 4  # every set of them that a key can match is a kind of key

_Others = list[tuple[list[Strings] | None, list[Schema]]]


class Keys:
    def __init__(self, budget: Budget, scalars: Scalars, lose: Callable[..., None]) -> None:
        self._budget, self._scalars, self._lose = budget, scalars, lose
        self._eithers: dict[Schema, Schema] = {}  # kept, so that a recursive schema has an end

    def others(self, schemas: list[Schema], names: list[Case]) -> _Others:
        """Kinds of keys, or None for all, with their schemas. `names` is from `propertyNames`."""
        closed = (each for each in schemas if each.get("additionalProperties") is NOTHING)
        if any(not each.get("patternProperties") for each in closed):
            return []
        allowed = [strings for case in names for strings in self._scalars.strings(case)]
        patterns = list(dict.fromkeys(p for s in schemas for p in s.get("patternProperties", ())))
        try:
            if len(patterns) > _MAX_PATTERNS or not all(pattern.tree for pattern in patterns):
                raise TooCostly
            found = [
                self._matching(schemas, allowed, dict(zip(patterns, matched, strict=True)))
                for matched in product((True, False), repeat=len(patterns))
            ]
        except TooCostly:
            found = self._loosely(schemas, allowed)
        return [(None if keys == [ANY_STRING] else keys, values) for keys, values in found if keys]

    def unevaluated(self, case: Case) -> list[Schema]:
        """Restates `unevaluatedProperties` as applying to the keys that no subschema names."""
        result = []
        for schema in case.schemas:
            if "unevaluatedProperties" not in schema.keywords:
                continue
            place, visited = schema.place_of("unevaluatedProperties"), {schema: None}
            for each in (queue := [schema]):
                self._budget.spend()
                self._lose(*[place] * bool(each.branches()))  # a branch may name a key, yet fail
                inner = dict.fromkeys([*each.conjuncts(), *each.branches()])
                queue += [own for own in inner if own not in visited]
                visited |= inner
            if any("additionalProperties" in each.keywords for each in queue) or any(
                "unevaluatedProperties" in each.keywords for each in queue[1:]
            ):
                continue
            keywords = {
                keyword: {key: ANYTHING for each in queue for key in each.get(keyword, ())}
                for keyword in ("properties", "patternProperties")
            }
            others = {"additionalProperties": schema.get("unevaluatedProperties")}
            result.append(Schema(place, keywords | others, is_derived=True))
        return result

    def _matching(
        self, schemas: list[Schema], allowed: list[Strings], matched: dict[Pattern, bool]
    ) -> tuple[list[Strings], list[Schema]]:
        values: list[Schema] = []
        for schema in schemas:
            own = [inner for p, inner in schema.get("patternProperties", {}).items() if matched[p]]
            values += own or schema.under("additionalProperties")
        if NOTHING in values:
            return [], values
        wanted = tuple(pattern for pattern in matched if matched[pattern])
        unwanted = tuple(pattern for pattern in matched if not matched[pattern])
        keys = [
            replace(each, wanted=each.wanted + wanted, unwanted=each.unwanted + unwanted)
            for each in allowed
        ]
        return list(filter(self._scalars.exist, keys)), values

    def _loosely(
        self, schemas: list[Schema], allowed: list[Strings]
    ) -> list[tuple[list[Strings], list[Schema]]]:
        """Any key may have any value that some key may have."""
        values = []
        for schema in schemas:
            if not schema.get("patternProperties"):
                values += schema.under("additionalProperties")
                continue
            place = schema.place_of("patternProperties")
            self._lose(place)
            if "additionalProperties" in schema.keywords:
                self._lose(schema.place_of("additionalProperties"))
                choices = [*schema.under("patternProperties"), schema.get("additionalProperties")]
                either = Schema(place, {"anyOf": choices}, is_derived=True)
                values.append(self._eithers.setdefault(schema, either))
        return [(allowed, values)]
