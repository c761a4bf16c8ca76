"""Checks a value against a whole schema at a bounded cost, which general validators do not."""

import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.schema import Schema
from router.chat.schemas.values import NUMBERS, exact, identity, kind_of

_MAX_DIGITS = 5000  # of a number that is divided
_Comparison = Callable[[Any, Any], bool]
_BOUNDS: dict[str, _Comparison] = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


@dataclass(frozen=True)
class Fault:
    place: str  # of the keyword that does not hold; empty for the schema `false`
    path: tuple[str | int, ...] = ()
    detail: str = ""

    def __str__(self) -> str:
        path = "".join(f"[{s}]" if isinstance(s, int) else f".{s[:100]}" for s in self.path)
        problem = f"is invalid by `{self.place}`" if self.place else "is not allowed"
        return f"`${path}` {problem}{self.detail and f': {self.detail}'}"


class Validator:
    """Its methods raise `TooCostly`. Each schema is tried once for each value."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        # An entry keeps its value alive, so that no other takes its id.
        self._known: dict[tuple[Schema, int], tuple[Fault | None, Any]] = {}

    def accepts(self, schema: Schema, value: Any) -> bool:
        return self.fault(schema, value) is None

    def fault(self, schema: Schema, value: Any) -> Fault | None:
        self._budget.spend()
        if not schema.keywords:
            return None
        if (key := (schema, id(value))) not in self._known:
            try:
                self._known[key] = next(filter(None, self._faults(schema, value)), None), value
            except RecursionError as error:
                raise TooCostly from error
        return self._known[key][0]

    def schemas_of(self, schema: Schema, key: str) -> list[Schema]:
        """Those that `schema` applies to the value of a key."""
        own = [schema.get("properties")[key]] if key in schema.get("properties", ()) else []
        for pattern, inner in schema.get("patternProperties", {}).items():
            if pattern.is_found(key, self._budget):
                own.append(inner)
        return own or list(filter(None, [schema.get("additionalProperties")]))

    def _faults(self, schema: Schema, value: Any) -> Iterator[Fault | None]:
        kind = kind_of(value)
        if keyword := next(self._broken(schema, value, kind), None):
            yield Fault(schema.place and schema.place_of(keyword))
        for inner in schema.conjuncts():
            yield self.fault(inner, value)
        if condition := schema.get("if"):
            outcome = schema.get("then" if self.accepts(condition, value) else "else")
            yield outcome and self.fault(outcome, value)
        if kind == "array":
            yield from self._item_faults(schema, value)
        elif kind == "object":
            yield from self._member_faults(schema, value)

    def _broken(self, schema: Schema, value: Any, kind: str) -> Iterator[str]:
        for keyword, given in schema.keywords.items():
            if not self._holds(keyword, given, value, kind):
                yield keyword

    def _holds(self, keyword: str, given: Any, value: Any, kind: str) -> bool:
        match keyword:
            case "type":
                return kind in given
            case "enum" | "const":
                return self._identity(value) in given
            case "not":
                return not self.accepts(given, value)
            case "anyOf":
                return any(self._fitting(given, value))
            case "oneOf":
                return len(list(self._fitting(given, value))) == 1
            case "pattern" | "format" if kind == "string":
                return given.is_found(value, self._budget)
            case "multipleOf" if kind in NUMBERS:
                return _is_multiple(exact(value), given)
            case "uniqueItems" if kind == "array":
                return len(set(map(self._identity, value))) == len(value)
        return _is_within(keyword, given, value, kind)

    def _identity(self, value: Any) -> Hashable:
        if isinstance(value, dict | list):
            self._budget.spend(len(repr(value)) / 20)
        return identity(value)

    def _fitting(self, branches: list[Schema], value: Any) -> Iterator[Schema]:
        # A long list of branches is usually one of documented constants, which need only a look-up.
        self._budget.spend(len(branches) / 30)
        if not isinstance(value, dict | list):
            own = identity(value)
            branches = [each for each in branches if own in each.keywords.get("const", (own,))]
        return (each for each in branches if self.accepts(each, value))

    def _item_faults(self, schema: Schema, value: list[Any]) -> Iterator[Fault | None]:
        prefix, rest = schema.get("prefixItems", ()), schema.get("items")
        for index, item in enumerate(value if rest else value[: len(prefix)]):
            yield self._within(index, prefix[index] if index < len(prefix) else rest, item)
        if wanted := schema.get("contains"):
            count = sum(self.accepts(wanted, item) for item in value)
            if not schema.get("minContains", 1) <= count <= schema.get("maxContains", count):
                yield Fault(schema.place_of("contains"))
        if others := schema.get("unevaluatedItems"):
            seen = self._evaluated(schema, value, "unevaluatedItems")
            yield from (self._within(i, others, v) for i, v in enumerate(value) if i not in seen)

    def _member_faults(self, schema: Schema, value: dict[str, Any]) -> Iterator[Fault | None]:
        self._budget.spend((len(value) + len(schema.get("required", ()))) / 4)
        for key in schema.get("required", ()):
            if key not in value:
                yield Fault(schema.place_of("required"), detail=f"it has no `{key[:100]}`")
        for key in getattr(value, "repeated", ()):
            if key in schema.get("properties", ()):
                yield Fault(schema.place_of("properties"), (key,), "it comes twice")
        names = schema.get("propertyNames")
        for key, item in value.items():
            if names and not self.accepts(names, key):
                yield Fault(schema.place_of("propertyNames"), (key,))
            yield from (self._within(key, inner, item) for inner in self.schemas_of(schema, key))
        for _, key, inner in schema.dependents():
            self._budget.spend(0.1)
            yield self.fault(inner, value) if key in value else None
        if others := schema.get("unevaluatedProperties"):
            seen = self._evaluated(schema, value, "unevaluatedProperties")
            yield from (self._within(k, others, v) for k, v in value.items() if k not in seen)

    def _within(self, step: str | int, schema: Schema, value: Any) -> Fault | None:
        fault = self.fault(schema, value)
        return fault and Fault(fault.place, (step, *fault.path), fault.detail)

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
            queue += (fresh := set(self._holding(each, value)) - visited)
            visited |= fresh
        return seen

    def _evaluates(self, schema: Schema, step: str | int, item: Any) -> bool:
        if isinstance(step, str):
            return bool(self.schemas_of(schema, step))
        if "items" in schema.keywords or step < len(schema.get("prefixItems", ())):
            return True
        return "contains" in schema.keywords and self.accepts(schema.get("contains"), item)

    def _holding(self, schema: Schema, value: Any) -> list[Schema]:
        inner = [*schema.conjuncts(), *schema.get("anyOf", ()), *schema.get("oneOf", ())]
        if condition := schema.get("if"):
            inner += [condition, schema.get("then" if self.accepts(condition, value) else "else")]
        if isinstance(value, dict):
            inner += [dependent for _, key, dependent in schema.dependents() if key in value]
        return [each for each in inner if each and self.accepts(each, value)]


def _is_within(keyword: str, bound: Any, value: Any, kind: str) -> bool:
    """True too if the keyword is no bound for this kind of value."""
    if kind in NUMBERS:
        return keyword not in _BOUNDS or _BOUNDS[keyword](exact(value), bound)
    if keyword[3:] == _SIZES.get(kind):
        return len(value) >= bound if keyword.startswith("min") else len(value) <= bound
    return True


def _is_multiple(number: Decimal, divisor: Decimal) -> bool:
    _, digits, exponent = number.as_tuple()
    if len(digits) + abs(int(exponent)) > _MAX_DIGITS:
        raise TooCostly
    return Fraction(number) % Fraction(divisor) == 0
