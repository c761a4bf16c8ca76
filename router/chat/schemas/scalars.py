"""Gathers the keywords for strings and numbers from all schemas of a case."""

from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.cases import Case
from router.chat.schemas.lark import COMPILE_STEPS, Definitions, compiled
from router.chat.schemas.numbers import MAX_DIGITS, Bound, Numbers
from router.chat.schemas.strings import Strings
from router.chat.schemas.values import NUMBERS

_UNREACHABLE = 10_000_000  # more characters, items or keys than any reply has


def places(case: Case, *keywords: str) -> list[str]:
    return [each.place_of(key) for each in case.schemas for key in keywords if key in each.keywords]


def given(case: Case, keyword: str) -> list[Any]:
    return [each.keywords[keyword] for each in case.schemas if keyword in each.keywords]


def sizes(case: Case, suffix: str) -> tuple[int, int | None]:
    least = min(max(given(case, f"min{suffix}"), default=0), _UNREACHABLE)
    most = min(given(case, f"max{suffix}"), default=_UNREACHABLE)
    return least, most if most < _UNREACHABLE else None


class Scalars:
    """Its methods give a list of one set of values, or of none if the keywords leave no value."""

    def __init__(self, budget: Budget, lose: Callable[..., None]) -> None:
        self._budget, self._lose = budget, lose
        self._existing: dict[Strings, bool] = {}

    def strings(self, case: Case) -> list[Strings]:
        least, most = sizes(case, "Length")
        if most is not None and least > most:
            return []
        for keyword in ("pattern", "format", "notPattern"):
            for schema in case.schemas:
                if keyword in schema.keywords and not schema.get(keyword).tree:
                    self._lose(schema.place_of(keyword))
        wanted = [*given(case, "pattern"), *given(case, "format")]
        strings = Strings(
            least,
            most,
            tuple(pattern for pattern in wanted if pattern.tree),
            tuple(pattern for pattern in given(case, "notPattern") if pattern.tree),
            tuple(key for values in given(case, "notEnum") for key in values if type(key) is str),
        )
        # Where their intersection is too costly, a pattern usually says more than a length.
        for attempt, lost in (
            (strings, ()),
            (replace(strings, least=0, most=None), ("minLength", "maxLength")),
        ):
            try:
                exist = self.exist(attempt)
            except TooCostly:
                continue
            self._lose(*places(case, *lost))
            return [attempt] * exist
        self._lose(*places(case, "pattern", "format", "notPattern", "notEnum"))
        return [Strings(least, most)]

    def exist(self, strings: Strings) -> bool:
        """Raises `TooCostly`."""
        if strings.has_only_lengths:
            return True
        if strings not in self._existing:
            if self._budget.is_spent:
                raise TooCostly
            self._existing[strings] = strings.exist(self._budget)
        return self._existing[strings]

    def numbers(self, case: Case) -> list[Numbers]:
        lows = self._bounds(case, "minimum", "exclusiveMinimum")
        highs = self._bounds(case, "maximum", "exclusiveMaximum")
        excluded = (key for values in given(case, "notEnum") for key in values)
        numbers = Numbers(
            case.kinds & NUMBERS,
            max(lows, key=lambda bound: (bound.value, bound.is_open), default=None),
            min(highs, key=lambda bound: (bound.value, not bound.is_open), default=None),
            tuple(key for key in excluded if isinstance(key, Decimal)),
        )
        steps = [schema for schema in case.schemas if "multipleOf" in schema.keywords]
        if steps:
            multiples = replace(numbers, step=steps[0].get("multipleOf"))
            if not multiples.exist():
                return []
            if self._can_hold(multiples):
                numbers, steps = multiples, steps[1:]
        self._lose(*(schema.place_of("multipleOf") for schema in steps))
        return [numbers] * numbers.exist()

    def _can_hold(self, multiples: Numbers) -> bool:
        if multiples.excluded or "integer" not in multiples.kinds or self._budget.is_spent:
            return False
        if not multiples.can_hold_step:
            return False
        if any(bound and abs(bound.value) >= 2**53 for bound in (multiples.low, multiples.high)):
            return False  # llguidance holds bounds as doubles
        self._budget.note(COMPILE_STEPS)
        definitions = Definitions()
        rule, lines = definitions.finish(multiples.multiples(definitions))
        return not compiled(rule, lines, is_small=True).is_error()

    def _bounds(self, case: Case, closed: str, opened: str) -> list[Bound]:
        bounds = []
        for schema in case.schemas:
            for keyword in (key for key in (closed, opened) if key in schema.keywords):
                if len(schema.get(keyword).as_tuple().digits) > MAX_DIGITS:
                    self._lose(schema.place_of(keyword))
                else:
                    bounds.append(Bound(schema.get(keyword), keyword == opened))
        return bounds
