"""The set of numbers that a schema allows, as a Lark terminal.

No automaton can compare every notation with a bound, since `0.001e3` is 1. So if the value matters,
a number must be plain decimal, or have one digit before the point and then an exponent, as JSON
libraries write it.
"""

import json
import math
import sys
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any

from router.chat.schemas.json_values import NUMBERS, as_decimal, kind_of
from router.chat.schemas.lark import Definitions, either
from router.chat.schemas.terminals.string_encoder import digit_ranges

MAX_DIGITS = 40  # significant digits in a bound
_MAX_WHOLE_STEP = 10_000  # its automaton has a state for each remainder

_WHOLE = "(0|[1-9][0-9]*)"
_PLAIN = rf"/{_WHOLE}(\.[0-9]+)?/"
_MANTISSA = r"/[1-9](\.[0-9]{1,20})?/"
_ZEROS = r"(\.0+)?"
_ANY_EXPONENT = r"/(0\.0{0,20}[1-9][0-9]*|[1-9][0-9]{0,20}(\.[0-9]+)?)[eE][+-]?[0-9]{1,2}/"
_ZERO = rf"/-?0{_ZEROS}([eE][+-]?[0-9]{{1,3}})?/"


@dataclass(frozen=True)
class Bound:
    value: Decimal
    is_open: bool = False

    def negated(self) -> "Bound":
        return Bound(self.value.copy_negate(), self.is_open)


# With an exponent a number must fit a double, or clients would read it as 0 or as infinite.
_SMALLEST, _LARGEST = Bound(as_decimal(math.ulp(0))), Bound(as_decimal(sys.float_info.max))


@dataclass(frozen=True)
class NumberSet:
    kinds: frozenset[str] = NUMBERS
    low: Bound | None = None
    high: Bound | None = None
    excluded: tuple[Decimal, ...] = ()
    step: Decimal | None = None  # `multipleOf`, which `multiples` enforces and `terminal` does not

    def is_satisfiable(self) -> bool:
        if not (self.low and self.high):
            return True
        if self.step or "fraction" not in self.kinds:
            step = Fraction(self.step or 1)
            step = step if "fraction" in self.kinds else Fraction(step.numerator)
            first = math.ceil(Fraction(self.low.value) / step)
            tried = (step * (first + more) for more in range(len(self.excluded) + 2))
            return any(self._has(number) for number in tried)
        if self.low.value == self.high.value:
            return self._has(Fraction(self.low.value)) and kind_of(self.low.value) in self.kinds
        return self.low.value < self.high.value

    def _has(self, number: Fraction) -> bool:
        low, high = self.low, self.high
        return not (
            (low and (number < Fraction(low.value) or (low.is_open and number == low.value)))
            or (high and (number > Fraction(high.value) or (high.is_open and number == high.value)))
            or number in self.excluded
        )

    def terminal(self, definitions: Definitions) -> str:
        needs_value = any(bound and bound.value for bound in (self.low, self.high))
        needs_value |= bool(self.excluded) or "integer" not in self.kinds
        sides = [("", self.low, self.high)]
        sides.append(('"-" ', self.high and self.high.negated(), self.low and self.low.negated()))
        ways = [_ZERO] * self._has(Fraction(0))
        for sign, low, high in sides:
            if high is None or high.value > 0:
                low = low if low and low.value > 0 else Bound(Decimal(0), is_open=True)
                sizes = [*_plain(low, high), *_scientific(low, high, definitions)]
                sizes += [_ANY_EXPONENT] * (not needs_value)
                ways += [sign + definitions.terminal(" | ".join(sizes))] if sizes else []
        parts = [either(ways)]
        if self.kinds != NUMBERS:
            parts.append("~" * ("fraction" in self.kinds) + definitions.terminal(_INTEGER))
        if self.excluded:
            parts.append("~" + either(map(number_regex, self.excluded)))
        return definitions.terminal(" & ".join(parts))

    @property
    def can_enforce_step(self) -> bool:
        """A fractional step must divide 1, so that only the digits after the point matter."""
        assert self.step
        if kind_of(self.step) == "integer":
            return self.step <= _MAX_WHOLE_STEP
        _, digits, power = self.step.normalize().as_tuple()
        is_short = len(digits) <= 4 and -int(power) <= MAX_DIGITS
        return is_short and Fraction(self.step).numerator == 1

    def multiples(self, definitions: Definitions) -> str:
        """A rule for `multipleOf`. Integer steps use llguidance's `%json`, as Lark lacks them."""
        assert self.step
        if kind_of(self.step) != "integer":
            rule = definitions.terminal(f"{self.terminal(definitions)} & {_fractions(self.step)}")
        else:
            schema: dict[str, Any] = {"type": "integer", "multipleOf": int(self.step)}
            for name, bound in (("Minimum", self.low), ("Maximum", self.high)):
                if bound:
                    key = f"exclusive{name}" if bound.is_open else name.lower()
                    schema[key] = float(bound.value)
            schema["x-guidance"] = {"whitespace_flexible": False}
            rule = rf"%json {json.dumps(schema)} /\.0+/?"
        return f"({rule} | {_ZERO})" if self._has(Fraction(0)) else rule


def _fractions(step: Decimal) -> str:
    """A regex for the multiples of a step that divides 1. For 0.025, the last two digits decide."""
    decimals = _split(step)[1]
    unit = int(decimals)
    width = next(count for count in range(len(decimals) + 1) if 10**count % unit == 0)
    free = len(decimals) - width
    endings = [f"{ending:0{width}}".rstrip("0") for ending in range(unit, 10**width, unit)]
    ways = ["0", *[f"[0-9]{{1,{free}}}"] * bool(free)]
    ways += [f"[0-9]{{{free}}}({'|'.join(endings)})"] * bool(endings)
    return rf"/-?[0-9]+(\.({'|'.join(ways)})0*)?/"


def number_regex(number: Decimal) -> str:
    if not number:
        return _ZERO
    size, power = number.copy_abs(), number.adjusted()
    exponent = rf"\+?0*{power}" if power > 0 else f"-0*{-power}" if power else "[+-]?0+"
    return f"/{'-' * (number < 0)}({_equal(size)}|{_equal(_mantissa(size))}[eE]{exponent})/"


def _mantissa(size: Decimal) -> Decimal:
    digits = size.as_tuple().digits
    return Decimal((0, digits, 1 - len(digits)))


def _split(size: Decimal) -> tuple[str, str]:
    whole, _, fraction = f"{size:f}".partition(".")
    return whole, fraction.rstrip("0")


def _equal(size: Decimal) -> str:
    whole, fraction = _split(size)
    return rf"{whole}\.{fraction}0*" if fraction else whole + _ZEROS


def _below(size: Decimal, or_equal: bool) -> str:
    """A regex that matches a well-formed plain decimal only if it is below `size`."""
    whole, fraction = _split(size)
    wholes = [f"[0-9]{{1,{len(whole) - 1}}}"] * (len(whole) > 1)
    for at, digit in enumerate(whole):
        if digit != "0":
            wholes.append(f"{whole[:at]}[0-{int(digit) - 1}][0-9]{{{len(whole) - at - 1}}}")
    ways = [rf"({'|'.join(wholes)})(\.[0-9]*)?"] * bool(wholes) + [whole] * bool(fraction)
    for at, digit in enumerate(fraction):
        if digit != "0":
            before = fraction[:at].rstrip("0")
            zeros = at - len(before)
            ways.append(
                rf"{whole}\.{before}(0{{0,{zeros}}}|0{{{zeros}}}[0-{int(digit) - 1}][0-9]*)"
            )
    return f"/{'|'.join(ways + [_equal(size)] * or_equal)}/"


def _plain(low: Bound | None, high: Bound | None, form: str = _PLAIN) -> list[str]:
    if low and high and low.value > high.value:
        return []
    parts = [form]
    if low:
        parts.append("~" + _below(low.value, or_equal=low.is_open))
    if high:
        parts.append(_below(high.value, or_equal=not high.is_open))
    return [" & ".join(parts)]


def _scientific(low: Bound, high: Bound | None, definitions: Definitions) -> list[str]:
    low = low if low.value >= _SMALLEST.value else _SMALLEST
    high = high if high and high.value <= _LARGEST.value else _LARGEST
    if low.value > high.value:
        return []
    first, last = low.value.adjusted(), high.value.adjusted()
    least, most = (Bound(_mantissa(bound.value), bound.is_open) for bound in (low, high))
    spans = [
        (least, None, first, first),
        (None, None, first + 1, last - 1),
        (None, most, last, last),
    ]
    return [
        f"{definitions.terminal(mantissa)} /{_exponents(start, end)}/"
        for above, below, start, end in ([(least, most, first, last)] if first == last else spans)
        for mantissa in _plain(above, below, _MANTISSA)
        if start <= end
    ]


def _exponents(first: int, last: int) -> str:
    ways = []
    for sign, low, high in ((r"\+?", max(first, 0), last), ("-", max(-last, 0), -first)):
        widths = (
            digit_ranges(
                max(low, 10 ** (width - 1) * (width > 1)), min(high, 10**width - 1), width, 10
            )
            for width in (1, 2, 3)
        )
        if digits := [each for ranges in widths for each in ranges]:
            ways.append(f"{sign}0{{0,3}}({'|'.join(digits)})")
    return f"[eE]({'|'.join(ways)})"


# An exponent makes an integer if it is at least the number of digits after the point.
_INTEGER = " | ".join(
    [_ZERO, rf"/-?[0-9]+{_ZEROS}([eE](\+?[0-9]+|-0+))?/"]
    + [rf"/-?[0-9]+\.[0-9]{{{count}}}0*{_exponents(count, 999)}/" for count in range(1, 21)]
)
