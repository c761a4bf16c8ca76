"""Turns a request's limits on its tokens into ids, which is all that workers deal in."""

from functools import cached_property

from baton.messages import Restrictions, ThinkingBudget
from baton.vocabulary.base import Vocabulary
from router.chat.replies.expect import Expectation
from router.errors import invalid
from router.request import Request

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Restrictor:
    def __init__(self, tokenizer: Vocabulary, stop_tokens: list[int]) -> None:
        self._tokenizer, self._stop_tokens = tokenizer, frozenset(stop_tokens)

    def of(self, request: Request, expectation: Expectation) -> Restrictions | None:
        """None if it has none, so that its steps cost nothing more."""
        own_stops = frozenset(request.stop_tokens if expectation.grammar else ())
        words = {tokens for word in request.bad_words for tokens in self._spellings(word)}
        wanted = Restrictions(
            min_tokens=request.min_tokens,
            allowed_tokens=frozenset(request.allowed_tokens),
            bad_words=sorted(words),
            own_stop_tokens=own_stops - self._stop_tokens,
            thinking_budget=self._budget(request.thinking_budget, expectation),
        )
        return None if wanted == Restrictions() else wanted

    def _spellings(self, word: str) -> list[tuple[int, ...]]:
        """A word has other tokens after a space."""
        encode, bare = self._tokenizer.encode, word.lstrip(" ")
        # SentencePiece puts a space before a text, so the word is encoded after a line break.
        lead = "\n" if self._tokenizer.pads_first_word else ""
        texts = (bare, " " + bare) if bare else (word,)
        found = [tuple(encode(lead + text)[len(encode(lead)) :]) for text in texts]
        if not all(found):
            raise invalid("bad_words", f"{word!r} has no tokens")
        return found

    def _budget(self, tokens: int | None, expectation: Expectation) -> ThinkingBudget | None:
        if tokens is None or not (around := expectation.reasoning):
            return None
        return ThinkingBudget(
            tokens=min(tokens, 2**31),
            begin=around.begin,
            end=around.end,
            other_ends=around.other_ends,
            partial_tokens=self._partial_tokens,
        )

    @cached_property
    def _partial_tokens(self) -> dict[int, int]:
        tokens = range(self._tokenizer.size)
        return {t: missing for t in tokens if (missing := _missing(self._tokenizer.piece(t)))}


def _missing(piece: bytes) -> int:
    """The bytes that its last character lacks, or minus its length if it only continues one."""
    if not (begun := piece.rstrip(_CONTINUATION_BYTES)):
        return -len(piece)
    needed = sum(begun[-1] >= first for first in (0xC0, 0xE0, 0xF0))
    return max(0, needed - (len(piece) - len(begun)))
