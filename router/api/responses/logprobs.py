"""Selects the log-probabilities of a reply's text, the only ones that a response can carry.

The router supplies them for every token, including those of reasoning and tool calls.
"""

from collections import deque

from baton.messages import Logprobs
from baton.vocabulary.base import Vocabulary
from router.api.openai.replies import token_logprob
from router.api.openai.reply_types import TokenLogprob
from router.chat.harmony_markers import MESSAGE
from router.request import Delta

_THINK_END, _HEADER_END, _REASONING_CHANNEL = b"</think>", MESSAGE.encode(), b"analysis"


class TextLogprobs:
    def __init__(self, tokenizer: Vocabulary) -> None:
        self._tokenizer, self._piece = tokenizer, tokenizer.piece
        self._waiting: deque[tuple[int, Logprobs]] = deque()
        self._has_text = False
        # The bytes of text that no token has covered yet. Whitespace is not counted, since the
        # parser may trim it.
        self._uncovered = 0

    def take(self, delta: Delta) -> list[TokenLogprob]:
        self._waiting += delta.logprobs
        if delta.text and not self._has_text:
            self._has_text = True
            self._drop_reasoning()
        self._uncovered += _non_whitespace_bytes(delta.text.encode())
        found = []
        while self._has_text and self._waiting:
            token, logprobs = self._waiting[0]
            if (size := _non_whitespace_bytes(self._piece(token))) and self._uncovered <= 0:
                break
            self._uncovered -= size
            self._waiting.popleft()
            found.append(token_logprob(token, logprobs, self._tokenizer, self._name))
        return found

    def _drop_reasoning(self) -> None:
        pieces = [self._piece(token) for token, _ in self._waiting]
        for _ in range(_first_of_text(pieces)):
            self._waiting.popleft()

    def _name(self, token: int) -> str:
        return self._piece(token).decode(errors="backslashreplace")


def _first_of_text(pieces: list[bytes]) -> int:
    """Text begins after `</think>`, or after the first Harmony header that is not an analysis."""
    for at, piece in enumerate(pieces):
        if piece == _THINK_END:
            return at + 1
        if piece == _HEADER_END:
            channel = b"".join(pieces[max(0, at - len(_REASONING_CHANNEL)) : at])
            if not channel.endswith(_REASONING_CHANNEL):
                return at + 1
    return 0


def _non_whitespace_bytes(text: bytes) -> int:
    return sum(map(len, text.split()))
