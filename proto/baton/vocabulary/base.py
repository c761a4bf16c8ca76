"""The tokenizer interface of routers and workers, for `tokenizer.json` and tiktoken alike."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Any

from llguidance import LLTokenizer

from baton.vocabulary.offsets import TextOffsets

# A long text is encoded in pieces of a few milliseconds. After each, the caller is told how many
# characters and tokens it had, and may pause or raise.
Progress = Callable[[int, int], None]
PIECE_CHARACTERS = 8192

_SEARCHED_CHARACTERS = 1 << 15


def unwatched(characters: int, tokens: int) -> None:
    pass


class Vocabulary(ABC):
    control_tokens: dict[str, int]  # a message's text must never encode to one of these
    size: int
    longest_token: int  # an upper bound, in characters
    pads_first_word = False  # SentencePiece adds a leading space, which is not part of a reply
    _hidden: set[int]  # special tokens, which a reply does not show

    @abstractmethod
    def encode(
        self, text: str, progress: Progress = unwatched, *, add_special_tokens: bool = False
    ) -> list[int]: ...

    @abstractmethod
    def encode_plain(self, text: str, progress: Progress = unwatched) -> list[int]:
        """Encodes anything that looks like a control token as ordinary text."""

    @abstractmethod
    def piece(self, token: int) -> bytes: ...

    @abstractmethod
    def for_grammars(self, size: int, stop_tokens: list[int]) -> LLTokenizer: ...

    def visible_piece(self, token: int) -> bytes:
        return b"" if token in self._hidden else self.piece(token)

    def offsets(
        self, text: str, tokens: list[int], progress: Progress = unwatched
    ) -> Iterable[int]:
        """Where each of the tokens that `encode` has made of `text` begins, in characters."""
        return map(TextOffsets().place, map(self.piece, tokens))

    @cached_property
    def boundary_tokens(self) -> Collection[str]:
        """The control tokens before which a text can be split without changing its encoding."""
        return self.control_tokens

    def segments(self, text: str, progress: Progress = unwatched) -> Iterator[str]:
        """Splits `text` into segments that can be encoded, and so cached, separately."""
        start = 0
        for match in self._control_matches(text, progress):
            if match[0] in self.boundary_tokens and match.start() > start:
                yield text[start : match.start()]
                start = match.start()
        if text:
            yield text[start:]

    def _control_matches(self, text: str, progress: Progress) -> Iterator[re.Match[str]]:
        """Searches a stretch at a time, since a search holds the GIL."""
        start = 0
        while start < len(text):
            end = start = (first := start) + _SEARCHED_CHARACTERS
            for match in self.control_pattern.finditer(text, first, end + self.longest_token):
                if match.start() < end:
                    start = max(end, match.end())
                    yield match
            progress(0, 0)

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self.control_tokens) if self.control_tokens else '(?!)'})")

    def intern(self, tokens: list[int]) -> list[int]:
        """Replaces each id with one shared int object, so that cached lists take less memory."""
        return list(map(self._ids.__getitem__, tokens))

    @cached_property
    def _ids(self) -> list[int]:
        return list(range(self.size))

    def split(self, text: str, progress: Progress = unwatched) -> Iterator[str | int]:
        """Yields the control tokens as ids, and the text between them as strings."""
        start = 0
        for match in self._control_matches(text, progress):
            if match.start() > start:
                yield text[start : match.start()]
            yield self.control_tokens[match[0]]
            start = match.end()
        if start < len(text):
            yield text[start:]

    def encode_parts(
        self,
        parts: Iterable[str | int],
        progress: Progress = unwatched,
        encode: Callable[[str, Progress], list[int]] | None = None,
    ) -> list[int]:
        """Adjacent strings are joined first, because a token may span their boundary."""
        encode = encode or self.encode_plain
        tokens: list[int] = []
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            items: Iterator[Any] = run
            if is_text:
                tokens += encode("".join(items), progress)
                continue
            for token in items:
                tokens.append(token)
                progress(0, 1)
        return tokens


def _any_of(names: Collection[str]) -> str:
    """Builds a regex for the longest name. As a trie, its cost does not grow with the names."""
    branches = [
        re.escape(first) + _any_of([name[1:] for name in group])
        for first, group in groupby(sorted(filter(None, names)), lambda name: name[0])
    ]
    if "" in names:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
