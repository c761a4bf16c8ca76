"""Parses JSON Schema's regular expressions (ECMA-262), and common Python syntax too."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache

import regex

Ranges = tuple[tuple[int, int], ...]  # code point ranges: sorted, disjoint and inclusive

EVERYTHING: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))

_MAX_GROUP_DEPTH = 40
_MAX_COUNT = 1_000_000
_MAX_PROPERTY_CLASSES = 8  # each takes a scan of all Unicode
_LAST_CASED = 0x2000  # cased letters above this are rare, and are not case-folded
_GROUP = re.compile(r"\((?:\?(?::|(=|!)|P?<\w+>))?")
_COUNT = re.compile(r"(?:([*+?])|\{([0-9]{1,9})(,([0-9]{0,9}))?\})\??")
_FLAGS = re.compile(r"\(\?([is]+)\)")
_CODE = re.compile(
    r"u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})|[ux]\{([0-9a-f]{1,6})\}"
    r"|(?-i:u)([0-9a-f]{4})|x([0-9a-f]{2})",
    re.IGNORECASE,
)
_PROPERTY = re.compile(r"[pP]\{([\w=]{1,40})\}")
_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "0": 0}


class Unsupported(Exception):
    """The regex is malformed, or uses something that a grammar lacks, such as a backreference."""


class Anchor(Enum):
    START = "^"
    END = "$"


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Group:
    branches: tuple[tuple["Part", ...], ...]


@dataclass(frozen=True)
class Repeat:
    part: "Part"
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookahead:
    group: Group
    is_wanted: bool


Part = Anchor | Characters | Group | Repeat | Lookahead


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(high, result[-1][1])
        else:
            result.append((low, high))
    return tuple(result)


def intersection(first: Ranges, second: Ranges) -> Ranges:
    pairs = ((max(a, c), min(b, d)) for a, b in first for c, d in second)
    return tuple((low, high) for low, high in pairs if low <= high)


def inverse(ranges: Ranges) -> Ranges:
    starts, ends = [0, *(high + 1 for _, high in ranges)], [low - 1 for low, _ in ranges]
    return intersection(tuple(zip(starts, [*ends, 0x10FFFF], strict=True)), EVERYTHING)


def ranges_of(text: str) -> Ranges:
    return merged((ord(letter), ord(letter)) for letter in text)


_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": merged(
        [*ranges_of("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"), (0x2000, 0x200A)]
    ),
}


def parse(source: str) -> Group:
    return _Parser(source).whole()


class _Parser:
    def __init__(self, source: str) -> None:
        flags = _FLAGS.match(source)
        self._source, self._at = source, flags.end() if flags else 0
        self._flags = flags[1] if flags else ""
        self._properties = 0

    def whole(self) -> Group:
        group = self._group(0)
        if self._at < len(self._source):
            raise Unsupported
        return group

    def _group(self, depth: int) -> Group:
        if depth > _MAX_GROUP_DEPTH:
            raise Unsupported
        branches: list[list[Part]] = [[]]
        while self._at < len(self._source) and not self._peek(")"):
            if self._accept("|"):
                branches.append([])
            else:
                branches[-1].append(self._counted(self._atom(depth)))
        return Group(tuple(map(tuple, branches)))

    def _atom(self, depth: int) -> Part:
        if opening := self._match(_GROUP):
            group = self._group(depth + 1)
            if not self._accept(")"):
                raise Unsupported
            return Lookahead(group, opening[1] == "=") if opening[1] else group
        if self._accept("^", "\\A"):
            return Anchor.START
        if self._accept("$", "\\Z", "\\z"):
            return Anchor.END
        if self._accept("."):
            return Characters(EVERYTHING if "s" in self._flags else inverse(ranges_of("\n")))
        if self._accept("["):
            return Characters(self._class())
        if _COUNT.match(self._source, self._at) or self._peek("{,"):
            raise Unsupported
        return Characters(intersection(self._folded(self._member()), EVERYTHING))

    def _counted(self, part: Part) -> Part:
        if not (count := self._match(_COUNT)):
            return part
        if count[1]:
            return Repeat(part, int(count[1] == "+"), 1 if count[1] == "?" else None)
        least = int(count[2])
        most = (int(count[4]) if count[4] else None) if count[3] else least
        if least > (_MAX_COUNT if most is None else min(most, _MAX_COUNT)):
            raise Unsupported
        return Repeat(part, least, most)

    def _class(self) -> Ranges:
        is_negated = self._accept("^")
        found: list[tuple[int, int]] = []
        while not self._accept("]"):
            if self._peek("[:"):  # a POSIX class, which ECMA would read as its letters
                raise Unsupported
            first = self._member()
            if _is_one(first) and not self._peek("-]") and self._accept("-"):
                last = self._member()
                if not _is_one(last):
                    first = (*first, *ranges_of("-"), *last)
                elif last < first:
                    raise Unsupported
                else:
                    first = ((first[0][0], last[0][0]),)
            found += first
        ranges = self._folded(merged(found))
        return inverse(ranges) if is_negated else intersection(ranges, EVERYTHING)

    def _member(self) -> Ranges:
        if not self._accept("\\"):
            return ranges_of(self._next())
        if found := self._match(_CODE):
            if found[1]:
                return ranges_of(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
            return ((code := int(found[3] or found[4] or found[5], 16), code),)
        if found := self._match(_PROPERTY):
            self._properties += 1
            if self._properties > _MAX_PROPERTY_CLASSES:
                raise Unsupported
            return _property(found[1]) if found[0][0] == "p" else inverse(_property(found[1]))
        letter = self._next()
        if ranges := _CLASSES.get(letter.lower()):
            return ranges if letter.islower() else inverse(ranges)
        if letter in _CONTROLS and not (letter == "0" and self._peek(*"01234567")):
            return ranges_of(chr(_CONTROLS[letter]))
        if letter.isalnum():
            raise Unsupported
        return ranges_of(letter)

    def _folded(self, ranges: Ranges) -> Ranges:
        if "i" not in self._flags:
            return ranges
        codes = (code for low, high in ranges for code in range(low, min(high, _LAST_CASED) + 1))
        others = (other for code in codes if len(other := chr(code).swapcase()) == 1)
        return merged([*ranges, *ranges_of("".join(others))])

    def _next(self) -> str:
        if self._at == len(self._source):
            raise Unsupported
        self._at += 1
        return self._source[self._at - 1]

    def _peek(self, *texts: str) -> bool:
        return self._source.startswith(texts, self._at)

    def _accept(self, *texts: str) -> bool:
        if not self._peek(*texts):
            return False
        self._at += len(next(text for text in texts if self._peek(text)))
        return True

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._source, self._at):
            self._at = found.end()
        return found


def _is_one(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


@lru_cache(64)
def _property(name: str) -> Ranges:
    try:
        runs = regex.finditer(rf"\p{{{name}}}+", _all_characters())
    except regex.error as error:
        raise Unsupported from error
    return tuple((run.start(), run.end() - 1) for run in runs)


@cache
def _all_characters() -> str:
    return "".join(map(chr, range(0x110000)))
