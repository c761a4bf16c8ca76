"""Finds the place that a stream seems to be copying from, and learns how far to trust it.

Tokens are kept as a string, one character each, so that searching runs at the speed of C.
"""

from array import array
from bisect import bisect_right
from itertools import cycle, islice

from engine.scheduler.plan import Draft

# Matches are classed by length. Each class has its chance that the next token matches too.
_LENGTHS = (1, 2, 3, 4, 6, 10, 16)
_FIRST_CHANCES = (0.15, 0.3, 0.4, 0.5, 0.65, 0.75, 0.9)
_FIRST_TRIALS, _MOST_TRIALS = 4, 40  # that a chance counts as the mean of
_LONG = _LENGTHS[-1]  # no longer match is looked for
_LEAST_CHANCE = 0.02
_EDIT_TOKENS = 64  # after an edit, copying usually goes on within this many


def as_text(tokens: "array[int]") -> str:
    return tokens.tobytes().decode("utf-32-le", "surrogatepass")


class NgramProposer:
    """Every token that a stream gives tests the match, whether or not a guess was run."""

    def __init__(self, earlier: str) -> None:
        self._text, self._origin = earlier, len(earlier)
        self._place = self._length = 0  # the `_length` tokens before `_place` equal the last ones
        self._left_at = 0  # where the last long match broke off
        self._chances, self._trials = list(_FIRST_CHANCES), [_FIRST_TRIALS] * len(_LENGTHS)

    def follow(self, tokens: "array[int]") -> None:
        """Takes all of the stream's tokens so far."""
        news = as_text(tokens[len(self._text) - self._origin :])
        self._text += news
        for token in news:
            if not self._length:
                break
            self._learn(is_hit=self._text[self._place] == token)
        if news and self._length < _LONG:
            self._search()

    def guess(self, most: int) -> Draft:
        chances, chance = [], 1.0
        for length in range(self._length, self._length + most) if self._length else ():
            if (chance := chance * self._chances[_class_of(length)]) < _LEAST_CHANCE:
                break
            chances.append(chance)
        # A copy that reaches the end of the text goes on to copy itself.
        source = self._text[self._place : self._place + len(chances)]
        return Draft(list(map(ord, islice(cycle(source), len(chances)))), chances)

    def _learn(self, *, is_hit: bool) -> None:
        kind = _class_of(self._length)
        self._trials[kind] = min(self._trials[kind] + 1, _MOST_TRIALS)
        self._chances[kind] += (is_hit - self._chances[kind]) / self._trials[kind]
        if is_hit:
            self._place, self._length = self._place + 1, self._length + 1
            return
        self._left_at = self._place if self._length >= _LONG else self._left_at
        self._length = 0

    def _search(self) -> None:
        """The longest match, and the latest of those. Between them, the searches are one pass."""
        text, end = self._text, len(self._text) - 1
        while self._length < _LONG and (at := text.rfind(text[-self._length - 1 :], 0, end)) >= 0:
            self._length += 1
            self._place = end = at + self._length
        if self._length and self._left_at:
            near = self._left_at, min(self._left_at + _EDIT_TOKENS, len(text) - 1)
            if (at := text.find(text[-self._length :], *near)) >= 0:
                self._place = at + self._length


def _class_of(length: int) -> int:
    return bisect_right(_LENGTHS, length) - 1
