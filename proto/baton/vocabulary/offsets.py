"""Finds where tokens begin in the text that they spell."""

import codecs


class TextOffsets:
    """Counts characters. A token that begins inside one has that character's offset."""

    def __init__(self, start: int = 0) -> None:
        self._decoder, self._count = codecs.getincrementaldecoder("utf-8")("replace"), start

    def place(self, piece: bytes) -> int:
        """Takes the next token's bytes, and returns its offset."""
        first = len(self._decoder.decode(piece[:1]))
        is_unfinished = bool(self._decoder.getstate()[0])
        offset = self._count + first + is_unfinished - bool(piece)
        self._count += first + len(self._decoder.decode(piece[1:]))
        return offset
