"""Combines a case's string and number keywords into a `StringSet` and a `NumberSet`."""

from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.json_values import NUMBERS
from router.chat.schemas.lark import COMPILE_STEPS, Definitions, byte_matcher
from router.chat.schemas.simplify.cases import Case
from router.chat.schemas.terminals.numbers import MAX_DIGITS, Bound, NumberSet
from router.chat.schemas.terminals.strings import StringSet

_UNREACHABLE = 10_000_000  # more characters, items or keys than any reply has


def paths(case: Case, *keywords: str) -> list[str]:
    return [each.path_of(key) for each in case.schemas for key in keywords if key in each.keywords]


def gather(case: Case, keyword: str) -> list[Any]:
    return [each.keywords[keyword] for each in case.schemas if keyword in each.keywords]


def size_bounds(case: Case, suffix: str) -> tuple[int, int | None]:
    least = min(max(gather(case, f"min{suffix}"), default=0), _UNREACHABLE)
    most = min(gather(case, f"max{suffix}"), default=_UNREACHABLE)
    return least, most if most < _UNREACHABLE else None


class ScalarBuilder:
    """`strings` and `numbers` return a list of one set, or an empty list if no value is valid."""

    def __init__(self, budget: Budget, relax: Callable[..., None]) -> None:
        self._budget, self._relax = budget, relax
        self._satisfiable: dict[StringSet, bool] = {}

    def strings(self, case: Case) -> list[StringSet]:
        least, most = size_bounds(case, "Length")
        if most is not None and least > most:
            return []
        for keyword in ("pattern", "format", "notPattern"):
            for schema in case.schemas:
                if keyword in schema.keywords and not schema.get(keyword).tree:
                    self._relax(schema.path_of(keyword))
        wanted = [*gather(case, "pattern"), *gather(case, "format")]
        strings = StringSet(
            least,
            most,
            tuple(pattern for pattern in wanted if pattern.tree),
            tuple(pattern for pattern in gather(case, "notPattern") if pattern.tree),
            tuple(key for values in gather(case, "notEnum") for key in values if type(key) is str),
        )
        # If enforcing both is too costly, keep the pattern, which usually says more than a length.
        for attempt, unenforced in (
            (strings, ()),
            (replace(strings, least=0, most=None), ("minLength", "maxLength")),
        ):
            try:
                is_satisfiable = self.is_satisfiable(attempt)
            except TooCostly:
                continue
            self._relax(*paths(case, *unenforced))
            return [attempt] * is_satisfiable
        self._relax(*paths(case, "pattern", "format", "notPattern", "notEnum"))
        return [StringSet(least, most)]

    def is_satisfiable(self, strings: StringSet) -> bool:
        """Raises `TooCostly`."""
        if strings.has_only_lengths:
            return True
        if strings not in self._satisfiable:
            if self._budget.is_spent:
                raise TooCostly
            self._satisfiable[strings] = strings.is_satisfiable(self._budget)
        return self._satisfiable[strings]

    def numbers(self, case: Case) -> list[NumberSet]:
        lows = self._bounds(case, "minimum", "exclusiveMinimum")
        highs = self._bounds(case, "maximum", "exclusiveMaximum")
        excluded = (key for values in gather(case, "notEnum") for key in values)
        numbers = NumberSet(
            case.kinds & NUMBERS,
            max(lows, key=lambda bound: (bound.value, bound.is_open), default=None),
            min(highs, key=lambda bound: (bound.value, not bound.is_open), default=None),
            tuple(key for key in excluded if isinstance(key, Decimal)),
        )
        steps = [schema for schema in case.schemas if "multipleOf" in schema.keywords]
        if steps:
            multiples = replace(numbers, step=steps[0].get("multipleOf"))
            if not multiples.is_satisfiable():
                return []
            if self._can_enforce(multiples):
                numbers, steps = multiples, steps[1:]
        self._relax(*(schema.path_of("multipleOf") for schema in steps))
        return [numbers] * numbers.is_satisfiable()

    def _can_enforce(self, multiples: NumberSet) -> bool:
        if multiples.excluded or "integer" not in multiples.kinds or self._budget.is_spent:
            return False
        if not multiples.can_enforce_step:
            return False
        if any(bound and abs(bound.value) >= 2**53 for bound in (multiples.low, multiples.high)):
            return False  # llguidance holds bounds as doubles
        self._budget.charge(COMPILE_STEPS)
        definitions = Definitions()
        rule, lines = definitions.finish(multiples.multiples(definitions))
        return not byte_matcher(rule, lines, is_small=True).is_error()

    def _bounds(self, case: Case, closed: str, opened: str) -> list[Bound]:
        bounds = []
        for schema in case.schemas:
            for keyword in (key for key in (closed, opened) if key in schema.keywords):
                if len(schema.get(keyword).as_tuple().digits) > MAX_DIGITS:
                    self._relax(schema.path_of(keyword))
                else:
                    bounds.append(Bound(schema.get(keyword), keyword == opened))
        return bounds
