"""Masks for `min_tokens`, `bad_words`, `allowed_token_ids`, stop tokens and thinking budgets.

A `Progress` is all that these need to know of an output. It is immutable and follows from the
tokens alone, so guesses, overlapped steps and a resumed stream get the same masks, and a step
costs the same however long the output is.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.messages import Restrictions, ThinkingBudget

# Reasoning may pass its budget by this many tokens in order to complete a character.
_GRACE_TOKENS = 8

_Bits = NDArray[np.uint8]


class NoTokenLeft(Exception):
    """The restrictions and the grammar have no next token in common."""


class _Sets(NamedTuple):
    permitted: _Bits  # at every position
    stops: _Bits
    model_stops: _Bits
    own_stops: _Bits


class Rules:
    """One request's restrictions, in the form that is quick to apply. Its choices share it."""

    def __init__(self, given: Restrictions, stop_tokens: frozenset[int]) -> None:
        self.given, self._stop_tokens = given, stop_tokens
        self._barred_after = given.bad_words.barred if given.bad_words else {}
        self._lengths = {len(start) for start in self._barred_after if start}
        self.memory = max(self._lengths, default=0)  # how many recent bytes matter
        self._sets: _Sets | None = None

    def start(self) -> "Progress":
        budget = self.given.thinking_budget
        thought = _Thought(budget, is_open=budget.begin is None) if budget else None
        return Progress(self, 0, b"", thought)

    def mask(self, at: "Progress", grammar: bytes | None, width: int) -> bytes | None:
        """Narrows the grammar's mask, if there is one. `width` is the size of the vocabulary."""
        given, sets = self.given, self._sets_for(width)
        valid = None if grammar is None else np.frombuffer(grammar, np.uint8, len(sets.stops))
        end = at.thought.due_token if at.thought else None
        if end is not None and (valid is None or _has(valid, end)):
            return _bits([end], width).tobytes()
        is_early = at.generated < given.min_tokens
        if valid is None and not (is_early or given.bad_words or given.allowed_tokens):
            return None
        if valid is not None and given.own_stop_tokens and (valid & sets.model_stops).any():
            valid = valid | sets.own_stops  # the grammar knows only the model's end tokens
        bits = sets.permitted if valid is None else sets.permitted & valid
        if is_early:
            bits = bits & ~sets.stops
        if barred := self._barred(at.recent):
            bits = bits & ~_bits(barred, width)
        if not bits.any():  # a reply that can only end still ends
            bits = sets.stops if valid is None else sets.stops & valid
            if not bits.any():
                raise NoTokenLeft("`bad_words` or `allowed_token_ids` bar every possible token")
        return bits.tobytes()

    def _barred(self, recent: bytes) -> list[int]:
        endings = (recent[-length:] for length in self._lengths if length <= len(recent))
        return [token for ending in endings for token in self._barred_after.get(ending, ())]

    def _sets_for(self, width: int) -> _Sets:
        if self._sets is None:
            allowed, own = self.given.allowed_tokens, self.given.own_stop_tokens
            permitted = _bits(allowed, width) if allowed else _pack(np.ones(width, bool))
            permitted &= ~_bits(self._barred_after.get(b"", ()), width)
            stops = self._stop_tokens
            self._sets = _Sets(permitted, *(_bits(x, width) for x in (stops, stops - own, own)))
        return self._sets


class _Thought(NamedTuple):
    """Reasoning that is under way, or that the reply's next tokens may still open."""

    budget: ThinkingBudget
    is_open: bool
    text: bytes = b""  # the output's end, as far as it may be part of a tag
    spent: int = 0  # tokens
    missing_bytes: int = 0  # of its last character
    closed: int = 0  # the tokens of the closing tag that have been forced

    @property
    def due_token(self) -> int | None:
        most = self.budget.tokens + (_GRACE_TOKENS if self.missing_bytes else 0)
        return self.budget.closing[self.closed] if self.is_open and self.spent >= most else None

    def after(self, token: int) -> "_Thought | None":
        """None once the rest of the reply can have no reasoning."""
        budget = self.budget
        text = self.text + budget.pieces.get(token, b"\0")
        if not self.is_open:
            begin, start = budget.begin or b"", text.removeprefix(b"\n")  # GLM writes a newline
            if start.startswith(begin):
                return _Thought(budget, True)
            return _Thought(budget, False, text) if begin.startswith(start) else None
        closed = self.closed + 1 if token == self.due_token else 0
        if budget.end in text or closed == len(budget.closing):
            return None
        change = budget.partial_tokens.get(token, 0)
        missing = change if change >= 0 else max(0, self.missing_bytes + change)
        return _Thought(budget, True, text[-len(budget.end) :], self.spent + 1, missing, closed)


class Progress(NamedTuple):
    rules: Rules
    generated: int
    recent: bytes  # the output's end, as far as it may be part of a bad word
    thought: _Thought | None

    def after(self, tokens: Iterable[int]) -> "Progress":
        rules, generated, recent, thought = self
        words = rules.given.bad_words
        for token in tokens:
            if words and rules.memory:
                piece = words.pieces.get(token)
                recent = (recent + piece)[-rules.memory :] if piece else b""
            thought = thought and thought.after(token)
            generated += 1
        return Progress(rules, generated, recent, thought)

    def mask(self, grammar: bytes | None, width: int) -> bytes | None:
        """Raises `NoTokenLeft`."""
        return self.rules.mask(self, grammar, width)


def _bits(tokens: Collection[int], width: int) -> _Bits:
    flags = np.zeros(width, bool)
    flags[[token for token in tokens if token < width]] = True
    return _pack(flags)


def _pack(flags: NDArray[np.bool_]) -> _Bits:
    """Samplers read masks in 32-bit words."""
    packed = np.packbits(flags, bitorder="little")
    return np.concatenate([packed, np.zeros(-len(packed) % 4, np.uint8)])


def _has(bits: _Bits, token: int) -> bool:
    return bool(bits[token // 8] >> token % 8 & 1)
