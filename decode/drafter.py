"""Proposes draft tokens without a model: those that the grammar forces, or an n-gram match."""

import math

from cachetools import LRUCache

from decode.ngram import NgramProposer, as_text
from engine.scheduler.sequence import Sequence
from engine.scheduler.speculation import Guess

_SESSION_TOKENS = 16 << 10  # of each session's latest output
_REMEMBERED_TOKENS = 4 << 20
_KEY_TOKENS = 64  # added to each entry's size, to account for its key
_SECONDS_PER_STREAM, _SECONDS_PER_TOKEN = 20e-6, 1e-9  # about what a search costs


class ContextDrafter:
    """Also searches a session's earlier output, since chat templates drop earlier reasoning.

    If searching every context would take too long, the streams take turns, but for those that copy.
    """

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._step, self._stride = 0, 1  # a stream has its turn once in `_stride` steps; 0 is never
        self._proposers: dict[Sequence, NgramProposer] = {}
        self._outputs: LRUCache[tuple[bytes, ...], str] = LRUCache(
            _REMEMBERED_TOKENS, lambda text: len(text) + _KEY_TOKENS
        )

    def propose(self, decodes: list[Sequence], seconds: float) -> list[Guess]:
        guesses = [self._propose(s) if self._has_turn(s) else Guess([], []) for s in decodes]
        cost = sum(_SECONDS_PER_STREAM + _SECONDS_PER_TOKEN * s.num_tokens for s in decodes)
        self._step, self._stride = self._step + 1, math.ceil(cost / seconds) if seconds else 0
        return guesses

    def look_ahead(self, sequence: Sequence) -> None:
        if sequence.matcher and self._has_turn(sequence):
            sequence.matcher.look_ahead(self._guess(sequence).tokens)

    def finish(self, sequence: Sequence) -> None:
        self._proposers.pop(sequence, None)
        if sequence.submit.sessions and (output := sequence.output):
            key = _session(sequence)
            self._outputs[key] = (self._outputs.get(key, "") + as_text(output))[-_SESSION_TOKENS:]

    def _has_turn(self, sequence: Sequence) -> bool:
        if not self._stride:
            return False
        proposer = self._proposers.get(sequence)
        return (
            not proposer
            or proposer.is_copying
            or not (self._step + sequence.arrival) % self._stride
        )

    def _propose(self, sequence: Sequence) -> Guess:
        if not sequence.matcher:
            return self._guess(sequence)
        if (lookahead := sequence.matcher.lookahead) is None:
            return Guess([], [])
        tokens, probs, _ = self._guess(sequence)
        forced = lookahead.forced[: self.max_tokens]
        if tokens[: len(forced)] != forced:
            return Guess(forced, [1.0] * len(forced), len(forced))
        tokens = tokens[: lookahead.num_allowed]
        given = probs[len(forced) - 1] if forced else 1
        return Guess(tokens, [min(prob / given, 1) for prob in probs[: len(tokens)]], len(forced))

    def _guess(self, sequence: Sequence) -> Guess:
        if (proposer := self._proposers.get(sequence)) is None:
            earlier = self._outputs.get(_session(sequence), "")
            proposer = self._proposers[sequence] = NgramProposer(earlier)
        proposer.update(sequence.tokens)
        return proposer.propose(self.max_tokens)


def _session(sequence: Sequence) -> tuple[bytes, ...]:
    """Includes the root hash, so that timing cannot leak text between accounts or cache salts."""
    return sequence.submit.root, *sequence.submit.sessions
