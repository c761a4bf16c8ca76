"""Expands `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies into a union of cases."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from router.chat.schemas.budget import Budget
from router.chat.schemas.json_values import ALL_KINDS, OBJECT, Values, kind_of
from router.chat.schemas.schema import ANYTHING, NOTHING, Schema
from router.chat.schemas.simplify.negation import Negator

_MAX_PRODUCT = 64  # llguidance's parser tracks all cases of a value at once


@dataclass(frozen=True)
class Case:
    """The values that satisfy the keywords of all `schemas`, ignoring their combinators."""

    schemas: tuple[Schema, ...] = ()
    kinds: frozenset[str] = ALL_KINDS
    values: Values | None = None  # if it has an `enum` or a `const`

    def intersect(self, kinds: frozenset[str], values: Values | None) -> "Case":
        if values is None or self.values is None:
            values = self.values if values is None else values
        else:
            few, many = sorted((values, self.values), key=len)
            values = {key: value for key, value in few.items() if key in many}
        return Case(self.schemas, self.kinds & kinds, values)

    @property
    def is_empty(self) -> bool:
        if self.values is None:
            return not self.kinds
        return not any(kind_of(value) in self.kinds for value in self.values.values())


class CaseExpander:
    """A combinator that makes too many cases is skipped, and its path is passed to `relax`."""

    def __init__(self, steps: float, relax: Callable[[str], None]) -> None:
        self._steps, self._budget, self._relax = steps, Budget(0), relax
        self._negator = Negator()
        self._outlines: dict[Schema, Case] = {}

    def expand(self, schemas: Iterable[Schema], may_split: bool = True) -> list[Case]:
        """A case with `values` is not expanded further, so the caller must validate its values."""
        # Each value gets half of the remaining steps, so that a costly one cannot starve the rest.
        share = self._steps / 2 if may_split else -1
        self._budget = Budget(share)
        cases = self._with_all([Case()], schemas)
        self._steps -= share - self._budget.left
        return cases

    def outline(self, schemas: Iterable[Schema]) -> Case:
        """A cheap superset of the kinds and values that the schemas allow, with no expansion."""
        case = Case()
        for schema in schemas:
            if schema not in self._outlines:
                self._outlines[schema] = self._outline(schema)
            case = case.intersect(self._outlines[schema].kinds, self._outlines[schema].values)
        return case

    def _outline(self, schema: Schema) -> Case:
        case = _narrowed(self.outline(schema.conjuncts()), schema)
        for keyword in ("anyOf", "oneOf"):
            if branches := [self.outline([branch]) for branch in schema.get(keyword, ())]:
                kinds = frozenset().union(*(branch.kinds for branch in branches))
                case = case.intersect(kinds, None)
        return case

    def _with_all(self, cases: list[Case], schemas: Iterable[Schema]) -> list[Case]:
        for schema in schemas:
            if schema.keywords:
                cases = self._with(cases, schema)
        return cases

    def _with(self, cases: list[Case], schema: Schema) -> list[Case]:
        self._budget.charge(sum(1 + len(case.schemas) / 50 for case in cases))
        settled = [case for case in cases if case.values is not None or schema in case.schemas]
        cases = [case for case in cases if case.values is None and schema not in case.schemas]
        if not cases:
            return settled
        # An output format's keys keep their source order, and a base may precede `properties`.
        names = list(schema.keywords)
        before = names[: names.index("properties")] if "properties" in names else ()
        if "allOf" in before or "$ref" in before:
            cases = self._with_all(cases, schema.conjuncts())
        cases = [own for case in cases if not (own := self._joined(case, schema)).is_empty]
        cases = self._with_all(cases, schema.conjuncts())
        for keyword, choices in self._choices(schema):
            cases = self._split(cases, schema, keyword, choices)
        return settled + cases

    def _joined(self, case: Case, schema: Schema) -> Case:
        case = _narrowed(Case((*case.schemas, schema), case.kinds, case.values), schema)
        has_keys = "required" in schema.keywords or "properties" in schema.keywords
        if has_keys and "object" in case.kinds and self._has_impossible_key(case.schemas):
            return case.intersect(ALL_KINDS - OBJECT, None)
        return case

    def _has_impossible_key(self, schemas: tuple[Schema, ...]) -> bool:
        """Whether a cheap check shows that some required key can have no value."""
        if len(schemas) < 2 or self._budget.is_spent:
            return False
        keys = {key for schema in schemas for key in schema.get("required", ())}
        self._budget.charge(len(keys) * len(schemas) / 4)
        return any(self.outline(_property(each, key) for each in schemas).is_empty for key in keys)

    def _choices(self, schema: Schema) -> Iterator[tuple[str, list[list[Schema]]]]:
        """Yields each combinator with its alternatives, each a list of schemas that all apply."""
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema.keywords:
                yield keyword, [[branch] for branch in schema.get(keyword)]
        if negated := schema.get("not"):
            ways = self._negator.violations(negated, schema.path_of("not"))
            yield "not", [[way] for way in ways]
        if (condition := schema.get("if")) and schema.keywords.keys() & {"then", "else"}:
            otherwise = self._negator.negate(condition, schema.path_of("if"))
            then, other = (schema.get(keyword, ANYTHING) for keyword in ("then", "else"))
            yield "if", [[condition, then], [otherwise, other]]
        for keyword, key, dependent in schema.dependents():
            path = schema.path_of(keyword)
            absent = Schema(path, {"properties": {key: NOTHING}}, is_derived=True)
            present = Schema(path, {"type": OBJECT, "required": [key]}, is_derived=True)
            yield keyword, [[absent], [present, dependent]]

    def _split(
        self, cases: list[Case], schema: Schema, keyword: str, choices: list[list[Schema]]
    ) -> list[Case]:
        result = [case for case in cases if case.values is not None]
        open_cases = [case for case in cases if case.values is None]
        if not open_cases:
            return cases
        limit = len(result) + max(_MAX_PRODUCT, len(open_cases))
        for choice in choices:
            own = [] if self._budget.is_spent else self._with_all(open_cases, choice)
            result += self._exclusive(own, schema, choice[0]) if keyword == "oneOf" else own
            if self._budget.is_spent or (len(open_cases) > 1 and len(result) > limit):
                self._relax(schema.path_of(keyword))
                return cases
        return result

    def _exclusive(self, cases: list[Case], schema: Schema, chosen: Schema) -> list[Case]:
        """Removes from one branch of a `oneOf` the values that another branch also accepts."""
        path, branches, result = schema.path_of("oneOf"), schema.get("oneOf"), []
        limit = 1 + _MAX_PRODUCT // len(branches)
        for case in cases:
            if case.values is not None:
                result.append(case)
                continue
            others = list(branches)
            others.remove(chosen)
            parts = [case]
            for other in others:
                # Half of the budget is kept for the branches themselves, which matter more.
                if self._budget.is_half_spent or len(parts) > limit:
                    self._relax(path)
                    parts = [case]
                    break
                if self._may_overlap(case, other):
                    parts = self._with(parts, self._negator.negate(other, path))
            result += parts
        return result

    def _may_overlap(self, case: Case, other: Schema) -> bool:
        self._budget.charge(0.5)
        outline = self.outline([other])
        both = case.intersect(outline.kinds, outline.values)
        if both.is_empty or both.kinds != OBJECT:
            return not both.is_empty
        return not self._has_impossible_key((*case.schemas, other, *other.conjuncts()))


def _narrowed(case: Case, schema: Schema) -> Case:
    case = case.intersect(schema.get("type", ALL_KINDS), schema.get("enum"))
    return case.intersect(ALL_KINDS, schema.get("const")) if "const" in schema.keywords else case


def _property(schema: Schema, key: str) -> Schema:
    if own := schema.get("properties", {}).get(key):
        return own
    if "patternProperties" in schema.keywords:
        return ANYTHING
    return schema.get("additionalProperties", ANYTHING)
