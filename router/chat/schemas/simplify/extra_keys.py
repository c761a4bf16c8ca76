"""Finds which keys an object may have besides its declared ones, and their values' schemas."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.schema import ANYTHING, NOTHING, Schema
from router.chat.schemas.simplify.cases import Case
from router.chat.schemas.simplify.scalars import ScalarBuilder
from router.chat.schemas.terminals.patterns import Pattern
from router.chat.schemas.terminals.strings import ANY_STRING, StringSet

_MAX_PATTERNS = 4  # each subset of the patterns makes a separate class of keys

_Others = list[tuple[list[StringSet] | None, list[Schema]]]


class ExtraKeys:
    def __init__(self, budget: Budget, scalars: ScalarBuilder, relax: Callable[..., None]) -> None:
        self._budget, self._scalars, self._relax = budget, scalars, relax
        self._unions: dict[Schema, Schema] = {}  # cached, so that a recursive schema terminates

    def others(self, schemas: list[Schema], names: list[Case]) -> _Others:
        """Returns (keys, value schemas) pairs; None is any key. `names` is `propertyNames`."""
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
            found = self._relaxed(schemas, allowed)
        return [(None if keys == [ANY_STRING] else keys, values) for keys, values in found if keys]

    def unevaluated(self, case: Case) -> list[Schema]:
        """Rewrites `unevaluatedProperties` to apply to the keys that no subschema names."""
        result = []
        for schema in case.schemas:
            if "unevaluatedProperties" not in schema.keywords:
                continue
            path, visited = schema.path_of("unevaluatedProperties"), {schema: None}
            for each in (queue := [schema]):
                self._budget.spend(1 + len(each.get("properties", ())) / 20)
                self._relax(*[path] * bool(each.branches()))  # a failed branch may name a key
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
            result.append(Schema(path, keywords | others, is_derived=True))
        return result

    def _matching(
        self, schemas: list[Schema], allowed: list[StringSet], matched: dict[Pattern, bool]
    ) -> tuple[list[StringSet], list[Schema]]:
        values: list[Schema] = []
        for schema in schemas:
            own = [inner for p, inner in schema.get("patternProperties", {}).items() if matched[p]]
            values += own or schema.subschemas("additionalProperties")
        if NOTHING in values:
            return [], values
        wanted = tuple(pattern for pattern in matched if matched[pattern])
        unwanted = tuple(pattern for pattern in matched if not matched[pattern])
        keys = [
            replace(each, wanted=each.wanted + wanted, unwanted=each.unwanted + unwanted)
            for each in allowed
        ]
        return list(filter(self._scalars.is_satisfiable, keys)), values

    def _relaxed(
        self, schemas: list[Schema], allowed: list[StringSet]
    ) -> list[tuple[list[StringSet], list[Schema]]]:
        """The fallback for too many patterns: any key may have any value that some key allows."""
        values = []
        for schema in schemas:
            if not schema.get("patternProperties"):
                values += schema.subschemas("additionalProperties")
                continue
            path = schema.path_of("patternProperties")
            self._relax(path)
            if "additionalProperties" in schema.keywords:
                self._relax(schema.path_of("additionalProperties"))
                choices = schema.subschemas("patternProperties")
                choices.append(schema.get("additionalProperties"))
                union = Schema(path, {"anyOf": choices}, is_derived=True)
                values.append(self._unions.setdefault(schema, union))
        return [(allowed, values)]
