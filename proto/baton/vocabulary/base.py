"""The tokenizer interface of routers and workers, for `tokenizer.json` and tiktoken alike."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any

from llguidance import LLTokenizer


class Vocabulary(ABC):
    control_tokens: dict[str, int]  # a message's text must never encode to one of these
    size: int
    longest_token: int  # an upper bound, in characters
    pads_first_word = False  # SentencePiece adds a leading space, which is not part of a reply
    _hidden: set[int]  # special tokens, which a reply does not show

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]: ...

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Encodes anything that looks like a control token as ordinary text."""

    @abstractmethod
    def piece(self, token: int) -> bytes: ...

    @abstractmethod
    def for_grammars(self, size: int, stop_tokens: list[int]) -> LLTokenizer: ...

    def visible_piece(self, token: int) -> bytes:
        return b"" if token in self._hidden else self.piece(token)

    @cached_property
    def boundary_tokens(self) -> Collection[str]:
        """The control tokens before which a text can be split without changing its encoding."""
        return self.control_tokens

    def segments(self, text: str) -> list[str]:
        """Splits `text` into segments that can be encoded, and so cached, separately."""
        found = self.control_pattern.finditer(text)
        cuts = [
            0,
            *(match.start() for match in found if match[0] in self.boundary_tokens),
            len(text),
        ]
        return [text[start:end] for start, end in pairwise(cuts) if end > start]

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self.control_tokens) if self.control_tokens else '(?!)'})")

    def intern(self, tokens: list[int]) -> list[int]:
        """Replaces each id with one shared int object, so that cached lists take less memory."""
        return list(map(self._ids.__getitem__, tokens))

    @cached_property
    def _ids(self) -> list[int]:
        return list(range(self.size))

    def split(self, text: str) -> list[str | int]:
        """Returns the control tokens as ids, and the text between them as strings."""
        parts = enumerate(self.control_pattern.split(text))
        return [self.control_tokens[part] if index % 2 else part for index, part in parts if part]

    def encode_parts(
        self, parts: Iterable[str | int], encode: Callable[[str], list[int]] | None = None
    ) -> list[int]:
        """Adjacent strings are joined first, because a token may span their boundary."""
        encode = encode or self.encode_plain
        tokens: list[int] = []
        for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
            items: list[Any] = list(run)
            tokens += encode("".join(items)) if is_text else items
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
