"""Gives the parsers one view of markers such as `<tool_call>`, whether special tokens or text."""

import re
from collections.abc import Iterable, Sequence

from baton.vocabulary.base import Vocabulary
from router.chat.detokenizer import partial_match

_CODE = re.compile(rb"\xff.", re.DOTALL)
_TAG = re.compile(r"</?\w+>")


class MarkerCodec:
    """The parsers read bytes, in which a marker's special token is 0xFF and one more byte.

    UTF-8 never contains 0xFF, so text that merely spells out such a token is not mistaken for it.
    """

    def __init__(self, tokenizer: Vocabulary, texts: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        tokens = {part for text in texts for part in tokenizer.split(text) if isinstance(part, int)}
        self._codes = {token: bytes([0xFF, 0x80 + index]) for index, token in enumerate(tokens)}
        self._tokens = {code: token for token, code in self._codes.items()}
        # Tags such as `<tool_call>` that are one token, and that a reply shows like any other text.
        self.visible_tags = frozenset(
            token
            for name, token in tokenizer.control_tokens.items()
            if _TAG.fullmatch(name) and tokenizer.visible_piece(token)
        )

    def parts(self, text: str) -> tuple[str | int, ...]:
        return tuple(self._tokenizer.split(text))

    def first_token(self, text: str) -> int | None:
        return next((part for part in self.parts(text) if isinstance(part, int)), None)

    def encode(self, text: str) -> bytes:
        return b"".join(
            self._codes[part] if isinstance(part, int) else part.encode()
            for part in self.parts(text)
        )

    def piece(self, token: int, *, shows_special: bool = False) -> bytes:
        return self._codes.get(token) or self._text(token, shows_special).replace(b"\xff", b"\xfe")

    def decode(self, data: bytes, *, shows_special: bool = False) -> bytes:
        """Restores the text of special tokens that the parsers did not consume as markers."""
        return _CODE.sub(lambda code: self._text(self._tokens[code[0]], shows_special), data)

    def _text(self, token: int, shows_special: bool) -> bytes:
        return (self._tokenizer.piece if shows_special else self._tokenizer.visible_piece)(token)


def find_first(text: bytes, markers: Sequence[bytes]) -> tuple[int, bytes | None]:
    """Returns the start of the marker that ends first in `text`, and that marker.

    With no whole marker, returns where a partial one starts, or the length of `text`, and None.
    """
    found = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    if found:
        return min(found)[1:]
    return min((partial_match(text, marker) for marker in markers), default=len(text)), None


def split_at_first(text: bytes, markers: Sequence[bytes]) -> tuple[bytes, bytes | None, bytes]:
    """The text that is certainly before the first marker, any whole marker, and what is left."""
    at, found = find_first(text, markers)
    return text[:at], found, text[at + len(found or b"") :]
