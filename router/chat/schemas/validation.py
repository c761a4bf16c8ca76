"""A JSON Schema validator with a bounded cost, which general-purpose validators lack."""

import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.json_values import NUMBERS, as_decimal, kind_of, value_key
from router.chat.schemas.schema import Schema

_MAX_DIGITS = 5000  # of a number that is checked against `multipleOf`
_Comparison = Callable[[Any, Any], bool]
_BOUNDS: dict[str, _Comparison] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


@dataclass(frozen=True)
class Violation:
    path: str  # of the failed keyword; empty for the schema `false`
    value_path: tuple[str | int, ...] = ()
    detail: str = ""

    def __str__(self) -> str:
        steps = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:100]}" for s in self.value_path)
        problem = f"is invalid by `{self.path}`" if self.path else "is not allowed"
        return f"`${steps}` {problem}{self.detail and f': {self.detail}'}"


class Validator:
    """Every method may raise `TooCostly`. Results are cached for each schema and value."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        # Each entry keeps its value alive, so that the value's `id` is not reused.
        self._known: dict[tuple[Schema, int], tuple[Violation | None, Any]] = {}

    def accepts(self, schema: Schema, value: Any) -> bool:
        return self.violation(schema, value) is None

    def violation(self, schema: Schema, value: Any) -> Violation | None:
        self._budget.spend()
        if not schema.keywords:
            return None
        if (key := (schema, id(value))) not in self._known:
            try:
                self._known[key] = next(filter(None, self._violations(schema, value)), None), value
            except RecursionError as error:
                raise TooCostly from error
        return self._known[key][0]

    def schemas_of(self, schema: Schema, key: str) -> list[Schema]:
        """The subschemas of `schema` that apply to the value of `key`."""
        own = [schema.get("properties")[key]] if key in schema.get("properties", ()) else []
        for pattern, inner in schema.get("patternProperties", {}).items():
            if pattern.search(key, self._budget):
                own.append(inner)
        return own or list(filter(None, [schema.get("additionalProperties")]))

    def _violations(self, schema: Schema, value: Any) -> Iterator[Violation | None]:
        kind = kind_of(value)
        if keyword := next(self._failed_keywords(schema, value, kind), None):
            yield Violation(schema.path and schema.path_of(keyword))
        for inner in schema.conjuncts():
            yield self.violation(inner, value)
        if condition := schema.get("if"):
            outcome = schema.get("then" if self.accepts(condition, value) else "else")
            yield outcome and self.violation(outcome, value)
        if kind == "array":
            yield from self._check_items(schema, value)
        elif kind == "object":
            yield from self._check_members(schema, value)

    def _failed_keywords(self, schema: Schema, value: Any, kind: str) -> Iterator[str]:
        for keyword, given in schema.keywords.items():
            if not self._holds(keyword, given, value, kind):
                yield keyword

    def _holds(self, keyword: str, given: Any, value: Any, kind: str) -> bool:
        match keyword:
            case "type":
                return kind in given
            case "enum" | "const":
                return self._value_key(value) in given
            case "not":
                return not self.accepts(given, value)
            case "anyOf":
                return any(self._matching_branches(given, value))
            case "oneOf":
                return len(list(self._matching_branches(given, value))) == 1
            case "pattern" | "format" if kind == "string":
                return given.search(value, self._budget)
            case "multipleOf" if kind in NUMBERS:
                return _is_multiple(as_decimal(value), given)
            case "uniqueItems" if kind == "array":
                return len(set(map(self._value_key, value))) == len(value)
        return _is_within(keyword, given, value, kind)

    def _value_key(self, value: Any) -> Hashable:
        if isinstance(value, dict | list):
            self._budget.spend(len(repr(value)) / 20)
        return value_key(value)

    def _matching_branches(self, branches: list[Schema], value: Any) -> Iterator[Schema]:
        # Many branches are usually documented constants, which need only a look-up each.
        self._budget.spend(len(branches) / 30)
        if not isinstance(value, dict | list):
            own = value_key(value)
            branches = [each for each in branches if own in each.keywords.get("const", (own,))]
        return (each for each in branches if self.accepts(each, value))

    def _check_items(self, schema: Schema, value: list[Any]) -> Iterator[Violation | None]:
        prefix, rest = schema.get("prefixItems", ()), schema.get("items")
        for index, item in enumerate(value if rest else value[: len(prefix)]):
            yield self._within(index, prefix[index] if index < len(prefix) else rest, item)
        if wanted := schema.get("contains"):
            count = sum(self.accepts(wanted, item) for item in value)
            if not schema.get("minContains", 1) <= count <= schema.get("maxContains", count):
                yield Violation(schema.path_of("contains"))
        if others := schema.get("unevaluatedItems"):
            seen = self._evaluated(schema, value, "unevaluatedItems")
            yield from (self._within(i, others, v) for i, v in enumerate(value) if i not in seen)

    def _check_members(self, schema: Schema, value: dict[str, Any]) -> Iterator[Violation | None]:
        self._budget.spend((len(value) + len(schema.get("required", ()))) / 4)
        for key in schema.get("required", ()):
            if key not in value:
                yield Violation(schema.path_of("required"), detail=f"it has no `{key[:100]}`")
        for key in getattr(value, "repeated", ()):
            if key in schema.get("properties", ()):
                yield Violation(schema.path_of("properties"), (key,), "it comes twice")
        names = schema.get("propertyNames")
        for key, item in value.items():
            if names and not self.accepts(names, key):
                yield Violation(schema.path_of("propertyNames"), (key,))
            yield from (self._within(key, inner, item) for inner in self.schemas_of(schema, key))
        for _, key, inner in schema.dependents():
            self._budget.spend(0.1)
            yield self.violation(inner, value) if key in value else None
        if others := schema.get("unevaluatedProperties"):
            seen = self._evaluated(schema, value, "unevaluatedProperties")
            yield from (self._within(k, others, v) for k, v in value.items() if k not in seen)

    def _within(self, step: str | int, schema: Schema, value: Any) -> Violation | None:
        found = self.violation(schema, value)
        return found and Violation(found.path, (step, *found.value_path), found.detail)

    def _evaluated(self, schema: Schema, value: Any, keyword: str) -> set[Any]:
        """The keys or indexes that the schema's other keywords, and their subschemas, apply to."""
        steps = range(len(value)) if isinstance(value, list) else value.keys()
        seen: set[Any] = set()
        visited = {schema}
        for each in (queue := [schema]):
            self._budget.spend(1 + len(value) / 4)
            if each is not schema and keyword in each.keywords:
                return set(steps)
            seen.update(step for step in steps if self._evaluates(each, step, value[step]))
            queue += (fresh := set(self._passing_subschemas(each, value)) - visited)
            visited |= fresh
        return seen

    def _evaluates(self, schema: Schema, step: str | int, item: Any) -> bool:
        if isinstance(step, str):
            return bool(self.schemas_of(schema, step))
        if "items" in schema.keywords or step < len(schema.get("prefixItems", ())):
            return True
        return "contains" in schema.keywords and self.accepts(schema.get("contains"), item)

    def _passing_subschemas(self, schema: Schema, value: Any) -> list[Schema]:
        inner = [*schema.conjuncts(), *schema.get("anyOf", ()), *schema.get("oneOf", ())]
        if condition := schema.get("if"):
            inner += [condition, schema.get("then" if self.accepts(condition, value) else "else")]
        if isinstance(value, dict):
            inner += [dependent for _, key, dependent in schema.dependents() if key in value]
        return [each for each in inner if each and self.accepts(each, value)]


def _is_within(keyword: str, bound: Any, value: Any, kind: str) -> bool:
    """Also True if the keyword is not a bound on this kind of value."""
    if kind in NUMBERS:
        return keyword not in _BOUNDS or _BOUNDS[keyword](as_decimal(value), bound)
    if keyword[3:] == _SIZES.get(kind):
        return len(value) >= bound if keyword.startswith("min") else len(value) <= bound
    return True


def _is_multiple(number: Decimal, divisor: Decimal) -> bool:
    _, digits, exponent = number.as_tuple()
    if len(digits) + abs(int(exponent)) > _MAX_DIGITS:
        raise TooCostly
    return Fraction(number) % Fraction(divisor) == 0
