"""Makes a request's prompt into token ids and images."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from baton.errors import SetupError
from baton.messages import Image
from baton.specs import ModelSpec
from router.chat.jinja_format import JinjaFormat
from router.chat.kimi_format import KimiFormat
from router.chat.kimi_tokenizer import RANKS_FILE, KimiTokenizer
from router.chat.template import ChatTemplate
from router.chat.tokenizer import Tokenizer
from router.chat.vocabulary import Vocabulary
from router.errors import invalid, too_long
from router.images.inserter import MAX_IMAGES, ImageInserter
from router.request import Chat


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: list[Image]


class Prompter:
    """Only the chat format can produce a control token: one typed in a message stays text."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        folder = Path(spec.folder)
        has_ranks = (folder / RANKS_FILE).exists()
        self.tokenizer: Vocabulary = KimiTokenizer(folder) if has_ranks else Tokenizer(folder)
        if self.tokenizer.size > spec.architecture.vocab_size:
            raise SetupError(
                f"The tokenizer in {spec.folder} has {self.tokenizer.size} tokens, but config.json "
                f"gives vocab_size {spec.architecture.vocab_size}."
            )
        self._format = _chat_format(spec, self.tokenizer)
        self._inserter = ImageInserter(spec, self.tokenizer) if spec.architecture.vision else None

    def encode(self, prompt: Chat | str | list[int], field: str) -> Prompt:
        """Images at http(s) URLs must have been fetched."""
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, field)
        if isinstance(prompt, str):
            self._check_size(field, len(prompt))
            return Prompt(self.tokenizer.encode(prompt, add_special_tokens=True), [])
        self.check_ids(prompt, field)
        return Prompt(prompt, [])

    def check_ids(self, tokens: list[int], field: str) -> None:
        size = self._spec.architecture.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise invalid(field, f"token ids must be from 0 to {size - 1}")

    def check_images(self, chat: Chat) -> None:
        """What can be refused without looking at any image."""
        if chat.images and not self._inserter:
            raise invalid(chat.images[0].field, f"{self._spec.name} takes only text, not images")
        if len(chat.images) > MAX_IMAGES:
            complaint = f"too many images: the request has {len(chat.images)}, over {MAX_IMAGES}"
            raise invalid(chat.images[MAX_IMAGES].field, complaint)

    def _encode_chat(self, chat: Chat, field: str) -> Prompt:
        self.check_images(chat)
        tokens = self._format.encode(chat, partial(self._check_size, field))
        if chat.images and self._inserter:
            return Prompt(*self._inserter.insert(tokens, chat.images, field))
        return Prompt(tokens, [])

    def _check_size(self, field: str, characters: int) -> None:
        """Refuses, without the cost of tokenizing it, text that cannot possibly fit."""
        if characters > self._spec.max_context * self.tokenizer.longest_token:
            raise too_long(field, self._spec.max_context)


def _chat_format(spec: ModelSpec, tokenizer: Vocabulary) -> KimiFormat | JinjaFormat:
    has_ranks = isinstance(tokenizer, KimiTokenizer)
    if has_ranks and spec.architecture.family == "kimi_k25":
        return KimiFormat(spec, tokenizer)
    template = ChatTemplate(Path(spec.folder))
    if has_ranks and not template.exists:
        return KimiFormat(spec, tokenizer)
    return JinjaFormat(spec, tokenizer, template)
