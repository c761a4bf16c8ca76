"""The tokenizer of a model that has a `tokenizer.json`, built on Hugging Face `tokenizers`."""

import re
from functools import cached_property
from pathlib import Path

import tokenizers
from llguidance import LLTokenizer

from baton.errors import SetupError
from baton.grammar import SLICES
from baton.hub.model_dir import read_json
from baton.vocabulary.base import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Added tokens such as <think>, [TOOL_CALLS] and DeepSeek's DSML between full-width bars are control
# tokens too, although models do not mark them `special`, so that decoding keeps them.
_MARKUP = re.compile(r"<\S+>|\[\S+\]|\uff5c\S+\uff5c")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


class Tokenizer(Vocabulary):
    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokenizer.json"
        decoder = read_json(self._path).get("decoder") or {}
        steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._alphabet = _byte_alphabet() if "ByteLevel" in steps else None
        self.pads_first_word = bool(steps & {"Strip", "Metaspace"})
        self._tokenizer = self._load()
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._pieces: dict[int, bytes] = {}
        self.control_tokens = {
            t.content: i
            for i, t in self._added.items()
            if t.special or _MARKUP.fullmatch(t.content)
        }
        self._hidden = {number for number, token in self._added.items() if token.special}
        vocabulary = self._tokenizer.get_vocab()
        self.size = max(vocabulary.values()) + 1
        self.longest_token = max(map(len, vocabulary))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return _encode(self._tokenizer, text, add_special_tokens)

    def encode_plain(self, text: str) -> list[int]:
        return _encode(self._plain_tokenizer, text, False)

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._decode_token(token)
        return self._pieces[token]

    def for_grammars(self, size: int, stop_tokens: list[int]) -> LLTokenizer:
        # The plain tokenizer marks all control tokens `special`, so no grammar matches one as text.
        return LLTokenizer(self._plain_tokenizer.to_str(), size, stop_tokens or None, SLICES)

    @cached_property
    def boundary_tokens(self) -> set[str]:
        # Other added tokens depend on the text before them, or match only after normalization.
        added = self._added.values()
        return {t.content for t in added if not (t.lstrip or t.single_word or t.normalized)}

    def _decode_token(self, token: int) -> bytes:
        # A model's vocabulary may be padded beyond its tokenizer's.
        name = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return name.encode()
        if self._alphabet and all(letter in self._alphabet for letter in name):
            return bytes(self._alphabet[letter] for letter in name)
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return name.replace("\u2581", " ").encode()

    @cached_property
    def _plain_tokenizer(self) -> tokenizers.Tokenizer:
        tokenizer = self._load()
        tokenizer.add_special_tokens(list(self.control_tokens))
        tokenizer.encode_special_tokens = True
        return tokenizer

    def _load(self) -> tokenizers.Tokenizer:
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(self._path))
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"{self._path} is not a usable tokenizer: {error}.") from None
        # Some files keep these from training, and would truncate prompts silently.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # Only the batch calls release the GIL.
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
