"""Finds every way in which tokens can spell a bad word, or a model would write around the ban."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import combinations, pairwise

from baton.messages import BadWords
from router.errors import invalid

_MAX_BYTES = 16 << 10  # of a request's words
# A word that ends in a space is completed by most of the vocabulary, and workers are sent the ids.
_MAX_BARRED = 1 << 20


class BadWordIndex:
    """A token may hold more than the word, as in `.eval(`, unless that makes it a longer word."""

    def __init__(self, tokens_by_piece: Mapping[bytes, list[int]]) -> None:
        self._tokens = tokens_by_piece
        self._longest = max(map(len, tokens_by_piece))
        self._holders: dict[bytes, list[bytes]] = defaultdict(list)
        for piece in tokens_by_piece:
            for part in _parts(piece):
                self._holders[part].append(piece)

    def find(self, words: list[str]) -> BadWords:
        if sum(len(word.encode()) for word in words) > _MAX_BYTES:
            raise invalid("bad_words", f"together they may have {_MAX_BYTES:,} bytes")
        texts = {(word.lstrip(" ") or word).encode() for word in words}
        barred: dict[bytes, list[int]] = defaultdict(list)
        starting_with, count = cache(self._starting_with), 0
        for text in texts:
            for cut in range(len(text)):
                pieces = starting_with(text[cut:]) if cut else self._holders.get(text, [])
                if (count := count + len(pieces)) > _MAX_BARRED:
                    raise invalid("bad_words", "too many of the model's tokens would complete them")
                if pieces:
                    barred[text[:cut]] += (token for p in pieces for token in self._tokens[p])
        return BadWords(self._unfinished(texts), dict(barred))

    def _starting_with(self, part: bytes) -> list[bytes]:
        return [piece for piece in self._holders.get(part, ()) if piece.startswith(part)]

    def _unfinished(self, texts: Iterable[bytes]) -> dict[int, bytes]:
        """The tokens that can begin a word or continue it."""
        starts = {text[:end] for text in texts for end in range(1, len(text))}
        pieces = {p for start in starts for p in self._holders.get(start, ()) if p.endswith(start)}
        for start in starts:
            endings = (start[-length:] for length in range(1, min(len(start), self._longest) + 1))
            pieces.update(filter(self._tokens.__contains__, endings))
        return {token: piece for piece in pieces for token in self._tokens[piece]}


def _parts(piece: bytes) -> set[bytes]:
    """Its stretches that neither begin nor end within a word."""
    text = piece.decode(errors="surrogateescape")
    pairs = enumerate(pairwise(map(_joins, text)), 1)
    cuts = [0, *(at for at, pair in pairs if not all(pair)), len(text)]
    return {text[a:b].encode(errors="surrogateescape") for a, b in combinations(cuts, 2)}


def _joins(character: str) -> bool:
    """Scripts without case, such as Chinese, often have no spaces, so a word may end anywhere."""
    return character.islower() or character.isupper() or character.isdigit()
