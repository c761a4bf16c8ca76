"""Masks for `min_tokens`, `bad_words`, `allowed_token_ids`, stop tokens and thinking budgets.

A `RestrictionState` is all that the masks need to know about an output. It is immutable and depends
only on the tokens, so draft tokens, overlapped steps and resumed requests get the same masks, and
a step costs the same however long the output is.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.restrictions import Restrictions, ThinkingBudget

# Reasoning may pass its budget by this many tokens in order to complete a character.
_GRACE_TOKENS = 8

_Bits = NDArray[np.uint8]
_Ids = NDArray[np.int64]


class NoTokenLeft(Exception):
    """The restrictions and the grammar have no next token in common."""


class _Masks(NamedTuple):
    permitted: _Bits  # at every position
    stops: _Bits
    model_stops: _Bits
    own_stops: _Bits


class CompiledRestrictions:
    """One request's restrictions, compiled to bitmasks. All its choices share them."""

    def __init__(self, given: Restrictions, stop_tokens: frozenset[int]) -> None:
        self.given, self._stop_tokens = given, stop_tokens
        banned = given.bad_words.banned_after if given.bad_words else {}
        self._banned_after = {start: _ids(tokens) for start, tokens in banned.items()}
        self._lengths = {len(start) for start in self._banned_after if start}
        self.lookback = max(self._lengths, default=0)  # the bytes of output that bad words need
        self._masks: _Masks | None = None
        self._long_bans: dict[bytes, _Bits] = {}

    def start(self) -> "RestrictionState":
        budget = self.given.thinking_budget
        reasoning = _Reasoning(budget, is_open=budget.begin is None) if budget else None
        return RestrictionState(self, 0, b"", reasoning)

    def mask(
        self, state: "RestrictionState", grammar: bytes | None, vocab_size: int
    ) -> bytes | None:
        """Narrows the grammar's mask, if any. Returns None if every token is allowed."""
        given, masks = self.given, self._masks_for(vocab_size)
        valid = None if grammar is None else np.frombuffer(grammar, np.uint8, len(masks.stops))
        end = state.reasoning.forced_token if state.reasoning else None
        if end is not None and (valid is None or _has(valid, end)):
            return _bits(_ids([end]), vocab_size).tobytes()
        is_early = state.generated < given.min_tokens
        if valid is None and not (is_early or given.bad_words or given.allowed_tokens):
            return None
        if valid is not None and given.own_stop_tokens and (valid & masks.model_stops).any():
            valid = valid | masks.own_stops  # the grammar knows only the model's end tokens
        bits = masks.permitted if valid is None else masks.permitted & valid
        if is_early:
            bits = bits & ~masks.stops
        for banned in self._bans(state.recent, vocab_size):
            bits = bits & ~banned
        if not bits.any():  # if only stop tokens are left, let the reply end
            bits = masks.stops if valid is None else masks.stops & valid
            if not bits.any():
                raise NoTokenLeft("`bad_words` or `allowed_token_ids` bar every possible token")
        return bits.tobytes()

    def _bans(self, recent: bytes, vocab_size: int) -> Iterator[_Bits]:
        """A word's start can ban most tokens. Its mask is kept if that is smaller than its ids."""
        endings = (recent[-length:] for length in self._lengths if length <= len(recent))
        few = []
        for start in filter(self._banned_after.__contains__, endings):
            if (tokens := self._banned_after[start]).nbytes < vocab_size // 8:
                few.append(tokens)
                continue
            if start not in self._long_bans:
                self._long_bans[start] = _bits(tokens, vocab_size)
            yield self._long_bans[start]
        if few:
            yield _bits(np.concatenate(few), vocab_size)

    def _masks_for(self, vocab_size: int) -> _Masks:
        if self._masks is None:
            allowed, own = self.given.allowed_tokens, self.given.own_stop_tokens
            permitted = _bits(_ids(allowed) if allowed else np.arange(vocab_size), vocab_size)
            permitted &= ~_bits(self._banned_after.get(b"", _ids(())), vocab_size)
            stops = self._stop_tokens, self._stop_tokens - own, own
            self._masks = _Masks(permitted, *(_bits(_ids(each), vocab_size) for each in stops))
        return self._masks


class _Reasoning(NamedTuple):
    """Reasoning that is under way, or that the reply's next tokens may still open."""

    budget: ThinkingBudget
    is_open: bool
    text: bytes = b""  # the end of the output, which may be the start of a tag
    spent: int = 0  # tokens
    missing_bytes: int = 0  # of its last character
    closed: int = 0  # the tokens of the closing tag that have been forced

    @property
    def forced_token(self) -> int | None:
        most = self.budget.tokens + (_GRACE_TOKENS if self.missing_bytes else 0)
        return self.budget.closing[self.closed] if self.is_open and self.spent >= most else None

    def after(self, token: int) -> "_Reasoning | None":
        """Returns None once the rest of the reply can contain no reasoning."""
        budget = self.budget
        text = self.text + budget.pieces.get(token, b"\0")
        if not self.is_open:
            begin, start = budget.begin or b"", text.removeprefix(b"\n")  # GLM writes a newline
            if start.startswith(begin):
                return _Reasoning(budget, True)
            return _Reasoning(budget, False, text) if begin.startswith(start) else None
        closed = self.closed + 1 if token == self.forced_token else 0
        if budget.end in text or closed == len(budget.closing):
            return None
        change = budget.partial_tokens.get(token, 0)
        missing = change if change >= 0 else max(0, self.missing_bytes + change)
        return _Reasoning(budget, True, text[-len(budget.end) :], self.spent + 1, missing, closed)


class RestrictionState(NamedTuple):
    compiled: CompiledRestrictions
    generated: int
    recent: bytes  # the end of the output, which may be the start of a bad word
    reasoning: _Reasoning | None

    def after(self, tokens: Iterable[int]) -> "RestrictionState":
        compiled, generated, recent, reasoning = self
        words = compiled.given.bad_words
        for token in tokens:
            if words and compiled.lookback:
                piece = words.pieces.get(token)
                recent = (recent + piece)[-compiled.lookback :] if piece else b""
            reasoning = reasoning and reasoning.after(token)
            generated += 1
        return RestrictionState(compiled, generated, recent, reasoning)

    def mask(self, grammar: bytes | None, vocab_size: int) -> bytes | None:
        """Raises `NoTokenLeft`."""
        return self.compiled.mask(self, grammar, vocab_size)


def _ids(tokens: Collection[int]) -> _Ids:
    return np.fromiter(tokens, np.int64, len(tokens))


def _bits(tokens: _Ids, vocab_size: int) -> _Bits:
    """Samplers read masks in 32-bit words."""
    flags = np.zeros(vocab_size + -vocab_size % 32, bool)
    flags[tokens[tokens < vocab_size]] = True
    return np.packbits(flags, bitorder="little")


def _has(bits: _Bits, token: int) -> bool:
    return bool(bits[token // 8] >> token % 8 & 1)
