"""Finds every token sequence that spells a bad word, so that a model cannot evade the ban."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import combinations, pairwise

from baton.restrictions import BadWords
from router.errors import invalid
from router.thread_pool.checkpoints import checked

_MAX_BYTES = 16 << 10  # for all of a request's words together
# Workers are sent the banned ids, and most tokens complete a word that ends in a space.
_MAX_BANNED_TOKENS = 1 << 20


class BadWordIndex:
    """Also bans tokens with text around the word (`.eval(`), but not longer words (`medieval`)."""

    def __init__(self, tokens_by_piece: Mapping[bytes, list[int]]) -> None:
        self._tokens = tokens_by_piece
        self._longest = max(map(len, tokens_by_piece))
        self._by_part: dict[bytes, list[bytes]] = defaultdict(list)  # pieces, by substring
        for piece in checked(tokens_by_piece):
            for part in _whole_word_parts(piece):
                self._by_part[part].append(piece)

    def find(self, words: list[str]) -> BadWords:
        if sum(len(word.encode()) for word in words) > _MAX_BYTES:
            raise invalid("bad_words", f"together they may have {_MAX_BYTES:,} bytes")
        texts = {(word.lstrip(" ") or word).encode() for word in words}
        banned: dict[bytes, list[int]] = defaultdict(list)
        starting_with, count = cache(self._starting_with), 0
        for text in texts:
            for cut in checked(range(len(text))):
                pieces = starting_with(text[cut:]) if cut else self._by_part.get(text, [])
                if (count := count + len(pieces)) > _MAX_BANNED_TOKENS:
                    raise invalid("bad_words", "too many of the model's tokens would complete them")
                if pieces:
                    banned[text[:cut]] += (token for p in pieces for token in self._tokens[p])
        return BadWords(self._unfinished(texts), dict(banned))

    def _starting_with(self, part: bytes) -> list[bytes]:
        return [piece for piece in self._by_part.get(part, ()) if piece.startswith(part)]

    def _unfinished(self, texts: Iterable[bytes]) -> dict[int, bytes]:
        """The bytes of each token that can begin a bad word or continue one, by token id."""
        starts = {text[:end] for text in texts for end in range(1, len(text))}
        pieces = {
            p
            for start in checked(starts)
            for p in self._by_part.get(start, ())
            if p.endswith(start)
        }
        for start in checked(starts):
            endings = (start[-length:] for length in range(1, min(len(start), self._longest) + 1))
            pieces.update(filter(self._tokens.__contains__, endings))
        return {token: piece for piece in pieces for token in self._tokens[piece]}


def _whole_word_parts(piece: bytes) -> set[bytes]:
    """The substrings of a token that neither begin nor end in the middle of a word."""
    text = piece.decode(errors="surrogateescape")
    pairs = enumerate(pairwise(map(_is_word_character, text)), 1)
    cuts = [0, *(at for at, pair in pairs if not all(pair)), len(text)]
    return {text[a:b].encode(errors="surrogateescape") for a, b in combinations(cuts, 2)}


def _is_word_character(character: str) -> bool:
    """Scripts without case, such as Chinese, often have no spaces, so a word may end anywhere."""
    return character.islower() or character.isupper() or character.isdigit()
