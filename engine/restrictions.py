"""Masks for `min_tokens`, `bad_words`, `allowed_token_ids`, stop tokens and thinking budgets.

A `Progress` is all that these need to know of an output. It is immutable and follows from the
tokens alone, so guesses, overlapped steps and a resumed stream get the same masks, and a step
costs the same however long the output is.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.messages import Restrictions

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
        # As in vLLM, a word is barred at its last token.
        self._barred_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *before, last in given.bad_words:
            self._barred_after[tuple(before)].append(last)
        self._lengths = {len(before) for before in self._barred_after if before}
        self.memory = max(self._lengths, default=0)  # how many recent tokens matter
        self._sets: _Sets | None = None

    def start(self) -> "Progress":
        budget = self.given.thinking_budget
        return Progress(self, 0, (), 0 if budget and budget.begin is None else None, 0)

    def mask(self, at: "Progress", grammar: bytes | None, width: int) -> bytes | None:
        """Narrows the grammar's mask, if there is one. `width` is the size of the vocabulary."""
        given, sets = self.given, self._sets_for(width)
        valid = None if grammar is None else np.frombuffer(grammar, np.uint8, len(sets.stops))
        if (end := self._due_end(at)) is not None and (valid is None or _has(valid, end)):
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

    def _due_end(self, at: "Progress") -> int | None:
        """The token that ends reasoning, once its budget is spent."""
        if not (budget := self.given.thinking_budget) or at.reasoned is None:
            return None
        grace = _GRACE_TOKENS if at.missing_bytes else 0
        return budget.end if at.reasoned >= budget.tokens + grace else None

    def _barred(self, recent: tuple[int, ...]) -> list[int]:
        endings = (recent[-length:] for length in self._lengths)
        return [token for ending in endings for token in self._barred_after.get(ending, ())]

    def _sets_for(self, width: int) -> _Sets:
        if self._sets is None:
            allowed, own = self.given.allowed_tokens, self.given.own_stop_tokens
            permitted = _bits(allowed, width) if allowed else _pack(np.ones(width, bool))
            permitted &= ~_bits(self._barred_after.get((), ()), width)
            stops = self._stop_tokens
            self._sets = _Sets(permitted, *(_bits(x, width) for x in (stops, stops - own, own)))
        return self._sets


class Progress(NamedTuple):
    rules: Rules
    generated: int
    recent: tuple[int, ...]
    reasoned: int | None  # the tokens of reasoning so far; None outside it, or with no budget
    missing_bytes: int  # of the reasoning's last character

    def after(self, tokens: Iterable[int]) -> "Progress":
        rules, generated, recent, reasoned, missing = self
        budget, memory = rules.given.thinking_budget, rules.memory
        for token in tokens:
            if memory:
                recent = (*recent, token)[-memory:]
            if budget and reasoned is None:
                reasoned = 0 if token == budget.begin and not generated else None
            elif budget and reasoned is not None:
                has_ended = token == budget.end or token in budget.other_ends
                reasoned = None if has_ended else reasoned + 1
                change = budget.partial_tokens.get(token, 0)
                missing = change if change >= 0 else max(0, missing + change)
            generated += 1
        return Progress(rules, generated, recent, reasoned, missing)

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
