"""Proposes draft tokens without a model: those that the grammar forces, or an n-gram match."""

from cachetools import LRUCache

from decode.ngram import NgramProposer, as_text
from engine.scheduler.sequence import Sequence
from engine.scheduler.speculation import Draft

_SESSION_TOKENS = 16 << 10  # of each session's latest output
_REMEMBERED_TOKENS = 4 << 20
_KEY_TOKENS = 64  # added to each entry's size, to account for its key


class ContextDrafter:
    """Also searches a session's earlier output, since chat templates drop earlier reasoning."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._proposers: dict[Sequence, NgramProposer] = {}
        self._outputs: LRUCache[tuple[bytes, ...], str] = LRUCache(
            _REMEMBERED_TOKENS, lambda text: len(text) + _KEY_TOKENS
        )

    def propose(self, decodes: list[Sequence], max_tokens: int) -> list[Draft]:
        return [self._propose(sequence, min(max_tokens, self._max_tokens)) for sequence in decodes]

    def look_ahead(self, sequence: Sequence) -> None:
        if sequence.matcher:
            sequence.matcher.look_ahead(self._guess(sequence, self._max_tokens).tokens)

    def finish(self, sequence: Sequence) -> None:
        self._proposers.pop(sequence, None)
        if sequence.submit.sessions and (output := sequence.output):
            key = _session(sequence)
            self._outputs[key] = (self._outputs.get(key, "") + as_text(output))[-_SESSION_TOKENS:]

    def _propose(self, sequence: Sequence, max_tokens: int) -> Draft:
        if not sequence.matcher:
            return self._guess(sequence, max_tokens)
        if (lookahead := sequence.matcher.lookahead) is None:
            return Draft([], [])
        tokens, probs = self._guess(sequence, max_tokens)
        forced = lookahead.forced[:max_tokens]
        if tokens[: len(forced)] != forced:
            return Draft(forced, [1.0] * len(forced))
        tokens = tokens[: lookahead.num_allowed]
        given = probs[len(forced) - 1] if forced else 1
        return Draft(tokens, [min(prob / given, 1) for prob in probs[: len(tokens)]])

    def _guess(self, sequence: Sequence, max_tokens: int) -> Draft:
        """Until the sequence grows, a shorter guess is the start of a longer one."""
        if (proposer := self._proposers.get(sequence)) is None:
            earlier = self._outputs.get(_session(sequence), "")
            proposer = self._proposers[sequence] = NgramProposer(earlier)
        proposer.update(sequence.tokens)
        return proposer.propose(max_tokens)


def _session(sequence: Sequence) -> tuple[bytes, ...]:
    """Includes the root hash, so that timing cannot leak text between accounts or cache salts."""
    return sequence.submit.root, *sequence.submit.sessions
