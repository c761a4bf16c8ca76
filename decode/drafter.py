"""Guesses a stream's next tokens with no model: what its grammar forces, or what it is copying."""

from collections.abc import Sequence

from cachetools import LRUCache

from decode.ngram import NgramProposer, as_text
from engine.scheduler.plan import Draft, Stream

_SESSION_TOKENS = 16 << 10  # of each session's latest output
_REMEMBERED_TOKENS = 4 << 20
_LEAST_TOKENS = 64  # that an entry counts as, for its key


class ContextDrafter:
    """It remembers sessions' output, since templates drop earlier reasoning from the prompt."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._copiers: dict[Stream, NgramProposer] = {}
        self._said: LRUCache[tuple[bytes, ...], str] = LRUCache(
            _REMEMBERED_TOKENS, lambda text: len(text) + _LEAST_TOKENS
        )

    def guess(self, streams: Sequence[Stream], most: int) -> list[Draft]:
        return [self._guess(stream, min(most, self._most)) for stream in streams]

    def ended(self, stream: Stream) -> None:
        self._copiers.pop(stream, None)
        if stream.submit.sessions and (output := stream.output):
            key = _session(stream)
            self._said[key] = (self._said.get(key, "") + as_text(output))[-_SESSION_TOKENS:]

    def _guess(self, stream: Stream, most: int) -> Draft:
        if (copier := self._copiers.get(stream)) is None:
            copier = self._copiers[stream] = NgramProposer(self._said.get(_session(stream), ""))
        copier.follow(stream.tokens)
        tokens, chances = copier.guess(most)
        if matcher := stream.matcher:
            forced = matcher.forced(output := stream.output)[:most]
            if tokens[: len(forced)] != forced:
                return Draft(forced, [1.0] * len(forced))
            tokens = tokens[: matcher.allows(output, tokens)]
            given = chances[len(forced) - 1] if forced else 1
            chances = [min(chance / given, 1) for chance in chances[: len(tokens)]]
        return Draft(tokens, chances)


def _session(stream: Stream) -> tuple[bytes, ...]:
    """With the root, so that neither accounts nor salts can time each other's text."""
    return stream.submit.root, *stream.submit.sessions
