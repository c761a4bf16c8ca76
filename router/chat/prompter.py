"""Makes a request's prompt into token ids and images."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from baton.errors import SetupError
from baton.messages import Image
from baton.specs import ModelSpec
from baton.vocabulary.base import Vocabulary
from baton.vocabulary.kimi import KimiTokenizer
from baton.vocabulary.load import load_vocabulary
from router.chat.jinja_format import JinjaFormat
from router.chat.kimi_format import KimiFormat
from router.chat.replies.dialects import find_dialect
from router.chat.replies.events import Marker
from router.chat.replies.expect import Expectation, Expectations
from router.chat.replies.parser import Thought
from router.chat.template import ChatTemplate
from router.chat.tools import check_choice, check_tools
from router.errors import ContextOverflow, invalid
from router.images.media import Media
from router.memo import Memo
from router.request import Chat, Request

_REMEMBERED_BYTES = 64 << 20  # of text: some 150 conversations of 100k tokens


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: list[Image]
    thought: Thought = Thought.NONE


class Prompter:
    """Only the chat format can produce a control token: one typed in a message stays text."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        folder = Path(spec.folder)
        self.tokenizer = load_vocabulary(folder)
        if self.tokenizer.size > spec.architecture.vocab_size:
            raise SetupError(
                f"The tokenizer in {spec.folder} has {self.tokenizer.size} tokens, but config.json "
                f"gives vocab_size {spec.architecture.vocab_size}."
            )
        self._memo = Memo(_REMEMBERED_BYTES)
        template = _own_template(spec, self.tokenizer)
        source = template.source if template else "<think>"
        self._dialect = dialect = find_dialect(self.tokenizer.control_tokens, source)
        self._format: JinjaFormat | KimiFormat = (
            JinjaFormat(spec, self.tokenizer, template, dialect)
            if template
            else KimiFormat(spec, self.tokenizer, dialect)
        )
        self.expectations = Expectations(self.tokenizer, dialect)
        marks = {Marker.THINK, Marker.THINK_END} <= set(dialect.markers.values())
        self.reasons = marks and "think>" in source
        self.media = Media(spec, self.tokenizer)

    def encode(self, prompt: Chat | str | list[int], field: str, account: str = "") -> Prompt:
        """Images at http(s) URLs must have been fetched."""
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, field, self._memo.of(account))
        if isinstance(prompt, str):
            self._check_size(field, len(prompt))
            return Prompt(self.tokenizer.encode(prompt, add_special_tokens=True), [])
        self.check_ids(prompt, field)
        return Prompt(prompt, [])

    def expect(self, request: Request, prompt: Prompt) -> Expectation:
        return self.expectations.of(request, prompt.thought)

    def check_ids(self, tokens: list[int], field: str) -> None:
        size = self._spec.architecture.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise invalid(field, f"token ids must be from 0 to {size - 1}")

    def _encode_chat(self, chat: Chat, field: str, memo: Memo) -> Prompt:
        names = memo.get(("names", chat.tools), partial(check_tools, chat.tools))
        check_choice(chat.tool_choice, names)
        check_size = partial(self._check_size, field)
        tokenize = partial(self._format.encode, memo=memo, check_size=check_size)
        tokens, images = self.media.encode(chat, field, tokenize)
        thought = self._thought(tokens)
        if thought is Thought.OPEN and chat.is_instant:  # the template has no switch for it
            tokens += self.tokenizer.encode("</think>")
            thought = Thought.NONE
        return Prompt(tokens, images, thought)

    def _thought(self, tokens: list[int]) -> Thought:
        if not self.reasons:
            return Thought.NONE
        # A template may put a line break after its last marker.
        last = next((t for t in tokens[:-4:-1] if self.tokenizer.piece(t).strip()), -1)
        states = {Marker.THINK: Thought.OPEN, Marker.THINK_END: Thought.NONE}
        return states.get(self._dialect.markers.get(last, Marker.OTHER), Thought.POSSIBLE)

    def _check_size(self, field: str, characters: int) -> None:
        """Refuses, without the cost of tokenizing it, text that cannot possibly fit."""
        fewest = -(-characters // self.tokenizer.longest_token)
        if fewest > self._spec.max_context:
            raise ContextOverflow(field, self._spec.max_context, fewest, is_exact=False)


def _own_template(spec: ModelSpec, tokenizer: Vocabulary) -> ChatTemplate | None:
    """None where Kimi's built-in format takes its place."""
    has_ranks = isinstance(tokenizer, KimiTokenizer)
    if has_ranks and spec.architecture.family == "kimi_k25":
        return None
    template = ChatTemplate(Path(spec.folder))
    return None if has_ranks and not template.source else template
