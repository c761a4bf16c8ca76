"""Kimi's tokenizer, from `tiktoken.model` and `tokenizer_config.json`."""

import base64
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
import tiktoken
from llguidance import LLTokenizer

from baton.errors import SetupError
from baton.grammar import SLICES
from baton.hub.model_dir import read_json
from baton.vocabulary.base import PIECE_CHARACTERS, Progress, Vocabulary, unwatched

RANKS_FILE = "tiktoken.model"

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS = (
    r"[\p{Han}]+",
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
    f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)
_CONTROL_SLOTS = 256  # the ids after the last rank that are reserved for control tokens

# Moonshot cuts text at these lengths, since longer runs overflow tiktoken's matcher.
_LONGEST_TEXT, _LONGEST_RUN = 400_000, 25_000
# The lookbehind keeps the search from starting again at every character of a run.
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN},}}|(?<!\S)\S{{{_LONGEST_RUN},}}")
# No match of `_WORDS`, and no run, continues past one of these characters.
_WORD_END = re.compile(r"\S(?=[ \t])|\n(?=\S)|[^\W_](?=\s)")
_LONGEST_SEARCH = 512


class _Added(msgspec.Struct):
    content: str
    special: bool = True


class _Config(msgspec.Struct):
    added_tokens_decoder: dict[int, _Added]


class KimiTokenizer(Vocabulary):
    def __init__(self, folder: Path) -> None:
        self._pieces = _read_ranks(folder / RANKS_FILE)
        ranks = {piece: rank for rank, piece in enumerate(self._pieces)}
        self._encoding = tiktoken.Encoding(
            "kimi", pat_str="|".join(_WORDS), mergeable_ranks=ranks, special_tokens={}
        )
        added = _read_control(folder / "tokenizer_config.json", first=len(ranks))
        self.control_tokens = {token.content: number for number, token in added.items()}
        self._hidden = {number for number, token in added.items() if token.special}
        self._pieces += [token.content.encode() for token in added.values()]
        self.size = len(self._pieces)
        self.longest_token = max(map(len, self._pieces))

    def encode(
        self, text: str, progress: Progress = unwatched, *, add_special_tokens: bool = False
    ) -> list[int]:
        return self.encode_parts(self.split(text, progress), progress)

    def encode_plain(self, text: str, progress: Progress = unwatched) -> list[int]:
        tokens = []
        for start in range(0, len(text), _LONGEST_TEXT):
            for words in _cut_words(text[start : start + _LONGEST_TEXT], progress):
                for piece in _cut_runs(words) if len(words) > _LONGEST_RUN else [words]:
                    tokens += (own := self._encoding.encode_ordinary(piece))
                    progress(len(piece), len(own))
        return tokens

    def piece(self, token: int) -> bytes:
        return self._pieces[token] if token < self.size else b""

    def for_grammars(self, size: int, stop_tokens: list[int]) -> LLTokenizer:
        ordinary = self._pieces[: min(self.control_tokens.values())]
        return LLTokenizer.from_tiktoken(  # type: ignore[attr-defined]
            encoder={piece: rank for rank, piece in enumerate(ordinary)},
            special_tokens=self.control_tokens,
            pattern="|".join(_WORDS),
            eos_token=stop_tokens or self.size - 1,
            n_vocab=size,
            slices=SLICES,
        )


def _cut_words(text: str, progress: Progress) -> Iterator[str]:
    """Cuts a long text where that changes no token."""
    start = 0
    for at in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
        if found := _WORD_END.search(text, at, at + min(PIECE_CHARACTERS, _LONGEST_SEARCH)):
            yield text[start : found.end()]
            start = found.end()
        progress(0, 0)
    yield text[start:]


def _cut_runs(text: str) -> Iterator[str]:
    start = 0
    for run in _LONG_RUN.finditer(text):
        for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
            yield text[start:cut]
            start = cut
    yield text[start:]


def _read_ranks(path: Path) -> list[bytes]:
    """Returns each token's bytes, by rank. tiktoken's own reader would write a cache file."""
    try:
        rows = [line.split() for line in path.read_bytes().splitlines() if line.strip()]
        by_rank = {int(rank): base64.b64decode(piece, validate=True) for piece, rank in rows}
        pieces = [by_rank[rank] for rank in range(len(rows))]
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError):
        raise SetupError(f"{path} should have a token in base64 for each rank from 0.") from None
    # tiktoken would panic on either, and perhaps only in the middle of a request.
    if len(set(pieces)) < len(pieces) or sum(len(piece) == 1 for piece in pieces) < 256:
        raise SetupError(f"{path} should have a token for every byte, and no token twice.")
    return pieces


def _read_control(path: Path, first: int) -> dict[int, _Added]:
    """Returns the control tokens from id `first` to the last named one, with gaps filled in."""
    try:
        named = msgspec.convert(read_json(path), _Config, str_keys=True).added_tokens_decoder
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: {error}.") from None
    if not named or not all(
        first <= number < first + _CONTROL_SLOTS and token.content
        for number, token in named.items()
    ):
        raise SetupError(
            f"{path}: added_tokens_decoder should name ids from {first} to "
            f"{first + _CONTROL_SLOTS - 1}, which follow the ranks in {RANKS_FILE}."
        )
    return {
        number: named.get(number) or _Added(f"<|reserved_token_{number}|>")
        for number in range(first, max(named) + 1)
    }
