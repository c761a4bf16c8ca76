"""Spells a format's markers for the parsers, whether they are control tokens, text or both."""

import re
from collections.abc import Iterable, Sequence

from baton.vocabulary.base import Vocabulary

_CODE = re.compile(rb"\xff.", re.DOTALL)


class Markers:
    """Parsers see one stream of bytes. In it a marker's control token is 0xFF and one more byte.

    UTF-8 never has 0xFF, so text that spells such a token out is not taken for it.
    """

    def __init__(self, tokenizer: Vocabulary, texts: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        tokens = {part for text in texts for part in tokenizer.split(text) if isinstance(part, int)}
        self._codes = {token: bytes([0xFF, 0x80 + index]) for index, token in enumerate(tokens)}
        self._tokens = {code: token for token, code in self._codes.items()}

    def parts(self, text: str) -> tuple[str | int, ...]:
        return tuple(self._tokenizer.split(text))

    def first_token(self, text: str) -> int | None:
        return next((part for part in self.parts(text) if isinstance(part, int)), None)

    def coded(self, text: str) -> bytes:
        return b"".join(
            self._codes[part] if isinstance(part, int) else part.encode()
            for part in self.parts(text)
        )

    def piece(self, token: int, *, shows_special: bool = False) -> bytes:
        return self._codes.get(token) or self._text(token, shows_special).replace(b"\xff", b"\xfe")

    def decoded(self, data: bytes, *, shows_special: bool = False) -> bytes:
        """A marker that stands where it marks nothing is shown like any other token."""
        return _CODE.sub(lambda code: self._text(self._tokens[code[0]], shows_special), data)

    def _text(self, token: int, shows_special: bool) -> bytes:
        return (self._tokenizer.piece if shows_special else self._tokenizer.visible_piece)(token)


def find_first(text: bytes, markers: Sequence[bytes]) -> tuple[int, bytes | None]:
    """Where the first marker to be completed starts, and that marker.

    If there is none, it gives where one may have begun, and so how much of `text` is certain.
    """
    found = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    if found:
        return min(found)[1:]
    return min((_partial_start(text, marker) for marker in markers), default=len(text)), None


def _partial_start(text: bytes, marker: bytes) -> int:
    at = text.find(marker[:1], max(0, len(text) - len(marker)))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[:1], at + 1)
    return len(text) if at < 0 else at
