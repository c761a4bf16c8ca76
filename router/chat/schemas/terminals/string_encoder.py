"""Lark terminals for characters, texts and regexes, allowing for JSON's string escapes."""

import threading
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import groupby

from cachetools import LRUCache, cached

from router.chat.schemas.lark import Definitions, literal, repeated
from router.chat.schemas.terminals.regex_parser import (
    EVERYTHING,
    Anchor,
    Characters,
    Group,
    Lookahead,
    Part,
    Ranges,
    Repeat,
    Unsupported,
    intersection,
    inverse,
    ranges_of,
)

_UNESCAPED = inverse(((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C)))
_PRINTABLE = intersection(_UNESCAPED, ((0x20, 0x7E),))
_NOT_PRINTABLE = inverse(_PRINTABLE)
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', ['"', r"\\", r"\/", *"bfnrt"], strict=True))
_NOTHING = r"[^\x00-\x{10ffff}]"


class Escapes(Enum):
    NONE = auto()  # a raw string
    ALL = auto()
    # Printable ASCII is not escaped, so a key's tokens are forced and can serve as draft tokens.
    NEEDED = auto()


class _Edge(Enum):
    """Where a part of a pattern begins or ends."""

    OPEN = auto()  # at an unanchored end of the pattern, so any text may lie beyond
    ANCHORED = auto()
    INSIDE = auto()


class StringEncoder:
    """Each method returns an expression for use in a terminal, without the string's quotes."""

    def __init__(self, definitions: Definitions, escapes: Escapes) -> None:
        self._terminal, self._escapes = definitions.terminal, escapes

    def characters(self, ranges: Ranges = EVERYTHING) -> str:
        return self._terminal(f"/{_regex(ranges, self._escapes)}/")

    def text(self, text: str) -> str:
        if self._escapes is Escapes.NONE or not text:
            return literal(text)
        parts: list[str] = []
        for is_fixed, run in groupby(text, self._has_one_encoding):
            if is_fixed:
                parts.append(literal("".join(run)))
            else:
                parts += (self.characters(((ord(letter), ord(letter)),)) for letter in run)
        return " ".join(parts)

    def pattern(self, tree: Group) -> str:
        """Matches the strings that contain a match of the regex. Raises `Unsupported`."""
        return self._part(tree, _Edge.OPEN, _Edge.OPEN)

    def without(self, marker: str) -> str:
        """Matches any text without `marker`, whose first character must occur in it only once.

        A complement (`~`) would be shorter, but combined with a long `maxLength` it makes
        llguidance run out of fuel when it has to prove that no match is left.
        """
        first, rest = marker[0], marker[1:]
        assert first not in rest

        def other_than(letters: str) -> str:
            return self.characters(inverse(ranges_of(letters)))

        run = f"{other_than(first)}*"
        near_misses = (
            f"{self.text(rest[:at])} ({other_than(first + letter)} {run})?"
            for at, letter in enumerate(rest)
        )
        return self._terminal(f"{run} ({self.text(first)} ({' | '.join(near_misses)}))*")

    def _has_one_encoding(self, letter: str) -> bool:
        return self._escapes is Escapes.NEEDED and " " <= letter <= "~" and letter not in '"\\/'

    def _part(self, part: Part, start: _Edge, end: _Edge) -> str:
        inside = _Edge.INSIDE
        match part:
            case Group(branches):
                return self._terminal(" | ".join(self._parts(b, start, end) for b in branches))
            case Characters(ranges):
                own = self.characters(ranges)
            case Repeat(inner, least, most):
                own = repeated(self._part(inner, inside, inside), least, most)
            case _:
                raise Unsupported
        return f"{self._beyond(start)}{own}{self._beyond(end)}".strip()

    def _parts(self, parts: Sequence[Part], start: _Edge, end: _Edge) -> str:
        if parts and parts[0] is Anchor.START and start is not _Edge.INSIDE:
            parts, start = parts[1:], _Edge.ANCHORED
        if parts and parts[-1] is Anchor.END and end is not _Edge.INSIDE:
            parts, end = parts[:-1], _Edge.ANCHORED
        if not parts:
            return f'{self._beyond(start)}""{self._beyond(end)}'
        written = []
        for index, part in enumerate(parts):
            before = _Edge.INSIDE if index else start
            if isinstance(part, Lookahead):
                written.append(self._lookahead(parts[index:], before, end))
                break
            written.append(
                self._part(part, before, end if index == len(parts) - 1 else _Edge.INSIDE)
            )
        return " ".join(written)

    def _lookahead(self, parts: Sequence[Part], start: _Edge, end: _Edge) -> str:
        """Intersects a lookahead with the rest of the regex, which must reach the string's end."""
        if end is _Edge.INSIDE or sum(isinstance(part, Lookahead) for part in parts) > 16:
            raise Unsupported
        look, here = parts[0], _Edge.INSIDE if start is _Edge.OPEN else start
        assert isinstance(look, Lookahead)
        sought = "~" * (not look.is_wanted) + self._part(look.group, here, _Edge.OPEN)
        both = self._terminal(f"({self._parts(parts[1:], here, end)}) & {sought}")
        return f"{self._beyond(start)}{both}"

    def _beyond(self, edge: _Edge) -> str:
        return f" {self.characters()}* " if edge is _Edge.OPEN else ""


def digit_ranges(low: int, high: int, width: int, base: int) -> list[str]:
    """Regular expressions for the numbers from `low` to `high`, padded with zeros to `width`."""
    if low > high or not width:
        return [""] * (low <= high)
    unit = base ** (width - 1)
    (first, low_rest), (last, high_rest) = divmod(low, unit), divmod(high, unit)

    def under(digit: int, low: int, high: int) -> list[str]:
        return [_digits(digit, digit) + rest for rest in digit_ranges(low, high, width - 1, base)]

    if first == last:
        return under(first, low_rest, high_rest)
    result = []
    if low_rest:
        result, first = under(first, low_rest, unit - 1), first + 1
    if high_rest < unit - 1:
        result, last = result + under(last, 0, high_rest), last - 1
    if first <= last:
        result.append(_digits(first, last) + _digits(0, base - 1) * (width - 1))
    return result


def _digits(low: int, high: int) -> str:
    digits = "0123456789abcdef"[low : high + 1]
    digits += "".join(digit.upper() for digit in digits if digit.isalpha())
    return digits if len(digits) == 1 else f"[{digits}]"


# The ranges in a key take up to 20 bytes for each character of the result.
@cached(LRUCache(16 << 20, lambda text: 500 + 20 * len(text)), lock=threading.Lock())
def _regex(ranges: Ranges, escapes: Escapes) -> str:
    if escapes is Escapes.NONE:
        return _class(ranges) if ranges else _NOTHING
    ways = [_class(plain)] if (plain := intersection(ranges, _UNESCAPED)) else []
    if short := [own for c, own in _SHORT_ESCAPES.items() if intersection(ranges, ranges_of(c))]:
        ways.append(rf"\\[{''.join(short)}]")
    coded = ranges if escapes is Escapes.ALL else intersection(ranges, _NOT_PRINTABLE)
    if codes := list(_codes(coded)):
        ways.append(rf"\\u(?:{'|'.join(codes)})")
    return "|".join(ways) or _NOTHING


def _class(ranges: Ranges) -> str:
    spans = (rf"\x{{{low:x}}}" + rf"-\x{{{high:x}}}" * (high > low) for low, high in ranges)
    return f"[{''.join(spans)}]"


def _codes(ranges: Ranges) -> Iterator[str]:
    """Regexes for what follows the first `\\u`. Surrogates are allowed only in pairs."""
    for low, high in intersection(ranges, ((0, 0xFFFF),)):
        yield from digit_ranges(low, high, 4, 16)
    for low, high in intersection(ranges, ((0x10000, 0x10FFFF),)):
        (first, low_rest), (last, high_rest) = (divmod(n - 0x10000, 0x400) for n in (low, high))
        blocks = [(first, first, low_rest, high_rest)]
        if first < last:
            blocks = [(first, first, low_rest, 0x3FF), (first + 1, last - 1, 0, 0x3FF)]
            blocks.append((last, last, 0, high_rest))
        for lead_low, lead_high, trail_low, trail_high in blocks:
            if leads := "|".join(digit_ranges(0xD800 + lead_low, 0xD800 + lead_high, 4, 16)):
                trails = "|".join(digit_ranges(0xDC00 + trail_low, 0xDC00 + trail_high, 4, 16))
                yield rf"(?:{leads})\\u(?:{trails})"
