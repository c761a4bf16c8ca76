"""The tokenizer of a model that has a `tokenizer.json`, built on Hugging Face `tokenizers`."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

import tokenizers
from llguidance import LLTokenizer

from baton.errors import SetupError
from baton.grammar import SLICES
from baton.hub.model_dir import read_json
from baton.vocabulary.base import PIECE_CHARACTERS, Progress, Vocabulary, unwatched

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Added tokens such as <think>, [TOOL_CALLS] and DeepSeek's DSML between full-width bars are control
# tokens too, although models do not mark them `special`, so that decoding keeps them.
_MARKUP = re.compile(r"<\S+>|\[\S+\]|\uff5c\S+\uff5c")
_WORD_END = re.compile(r"[^\W_](?=[^\w'])")
_LONGEST_PIECE, _CUTS_TRIED = 1 << 15, 32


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

    def encode(
        self, text: str, progress: Progress = unwatched, *, add_special_tokens: bool = False
    ) -> list[int]:
        tokens = self._in_pieces(self._tokenizer, text, progress)
        before, after = self._special_ends if add_special_tokens else ([], [])
        return before + tokens + after if before or after else tokens

    def encode_plain(self, text: str, progress: Progress = unwatched) -> list[int]:
        return self._in_pieces(self._plain_tokenizer, text, progress)

    def piece(self, token: int) -> bytes:
        if token not in self._pieces:
            self._pieces[token] = self._decode_token(token)
        return self._pieces[token]

    def offsets(self, text: str, tokens: list[int], progress: Progress = unwatched) -> list[int]:
        """The tokens need not spell the text, which may be normalized, or get special tokens."""
        found: list[int] = []
        reached = 0
        for start, end, lead, lead_tokens in self._pieces_of(self._tokenizer, text):
            piece, origin = lead + text[start:end], start - len(lead)
            (encoding,) = self._tokenizer.encode_batch([piece], add_special_tokens=False)
            for first, last in (spans := encoding.offsets[lead_tokens:]):
                found.append(min(origin + first, reached))  # a span may leave out a leading space
                reached = origin + last
            progress(end - start, len(spans))
        before, after = self._special_ends if len(found) < len(tokens) else ([], [])
        return [0] * len(before) + found + [len(text)] * len(after)

    def for_grammars(self, size: int, stop_tokens: list[int]) -> LLTokenizer:
        # The plain tokenizer marks all control tokens `special`, so no grammar matches one as text.
        return LLTokenizer(self._plain_tokenizer.to_str(), size, stop_tokens or None, SLICES)

    @cached_property
    def boundary_tokens(self) -> set[str]:
        # Other added tokens depend on the text before them, or match only after normalization.
        added = self._added.values()
        return {t.content for t in added if not (t.lstrip or t.single_word or t.normalized)}

    def _in_pieces(
        self, tokenizer: tokenizers.Tokenizer, text: str, progress: Progress
    ) -> list[int]:
        tokens: list[int] = []
        for start, end, lead, lead_tokens in self._pieces_of(tokenizer, text):
            tokens += (own := _encode(tokenizer, lead + text[start:end])[lead_tokens:])
            progress(end - start, len(own))
        return tokens

    def _pieces_of(
        self, tokenizer: tokenizers.Tokenizer, text: str
    ) -> Iterator[tuple[int, int, str, int]]:
        """Yields each piece's start and end, its lead, and how many tokens the lead has.

        A piece is encoded after the end of the last, as some tokenizers mark a text's start.
        """
        start, lead, lead_tokens = 0, "", 0
        while start < len(text):
            end, next_lead, next_tokens = self._cut(tokenizer, text, start)
            yield start, end, lead, lead_tokens
            start, lead, lead_tokens = end, next_lead, next_tokens

    def _cut(self, tokenizer: tokenizers.Tokenizer, text: str, start: int) -> tuple[int, str, int]:
        """Returns where the piece ends, the text just before that, and how many tokens that has.

        Tokenizers differ in what a token can span, so each cut is tried on the text around it. Only
        in a run of thousands of letters or spaces can a cut change a token.
        """
        if len(text) - start < 2 * PIECE_CHARACTERS:
            return len(text), "", 0
        last, reach = start + _LONGEST_PIECE, self._reach
        words = islice(_WORD_END.finditer(text, start + PIECE_CHARACTERS, last), _CUTS_TRIED)
        for cut in (*(word.end() for word in words), *range(last, last + _CUTS_TRIED)):
            if cut >= len(text):
                return len(text), "", 0
            before = _encode(tokenizer, lead := text[cut - reach : cut])
            if _encode(tokenizer, text[cut - reach : cut + reach])[: len(before)] == before:
                return cut, lead, len(before)
        return last, "", 0

    @cached_property
    def _reach(self) -> int:
        """How far from a cut its effect is looked for. No added token can span more."""
        return min(max(self.longest_token, 64), PIECE_CHARACTERS)

    @cached_property
    def _special_ends(self) -> tuple[list[int], list[int]]:
        """The tokens that `add_special_tokens` puts before a text and after it."""
        sample = self._tokenizer.encode("a")
        own = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])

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


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    # Only the batch calls release the GIL.
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
