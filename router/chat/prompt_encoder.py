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
from router.chat.memo import Memo
from router.chat.normalize import normalized
from router.chat.probe import THINK, THINK_END
from router.chat.replies.expect import Expectation, Expectations
from router.chat.replies.parser import Thought
from router.chat.template import ChatTemplate
from router.chat.tools import check_choice, check_tools
from router.errors import ContextOverflow, invalid
from router.images.media import Media
from router.limits import check_nesting
from router.request import Chat, Request

_REMEMBERED_BYTES = 64 << 20  # of text: some 150 conversations of 100k tokens
_UNKNOWN_FORMAT = (
    "its chat template has tool calls in a format that Baton does not know. The cluster file's "
    "`tool_format` or `chat_template` can give it one"
)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: list[Image]
    thought: Thought = Thought.NONE


class PromptEncoder:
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
        self._format: JinjaFormat | KimiFormat = (
            JinjaFormat(spec, self.tokenizer, template)
            if template
            else KimiFormat(spec, self.tokenizer)
        )
        traits = self._format.traits
        self.reasons, self.tool_format = traits.reasons, traits.tool_format
        self._expectations = Expectations(self.tokenizer, traits)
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
        return self._expectations.of(request, prompt.thought)

    def describe_tools(self) -> str:
        """Completes a sentence that begins with the model's name."""
        if not self.tool_format:
            return f"cannot call tools, since {_UNKNOWN_FORMAT}"
        name = self.tool_format.name
        if self._spec.tool_format:
            return f"calls tools in the {name} format, as `tool_format` says"
        if name == "generic":
            return "calls tools in the generic format, since its chat template has none"
        return f"calls tools in the {name} format"

    def check_ids(self, tokens: list[int], field: str) -> None:
        size = self._spec.architecture.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise invalid(field, f"token ids must be from 0 to {size - 1}")

    def _encode_chat(self, chat: Chat, field: str, memo: Memo) -> Prompt:
        self._check_tools(chat, memo)
        chat = normalized(chat, field, reasons=self.reasons)
        check_size = partial(self._check_size, field)
        tokenize = partial(self._format.encode, memo=memo, check_size=check_size)
        tokens, images = self.media.encode(chat, field, tokenize)
        thought = self._thought(chat, tokens)
        if thought is Thought.OPEN and chat.is_instant:  # the template has no switch for it
            return Prompt(tokens + self.tokenizer.encode(THINK_END), images, Thought.CLOSED)
        return Prompt(tokens, images, thought)

    def _check_tools(self, chat: Chat, memo: Memo) -> None:
        tools = chat.callable_tools
        if tools and not self.tool_format:
            raise invalid("tools", f"{self._spec.name} {self.describe_tools()}")
        for message in chat.messages:
            check_nesting(message.get("tools"), "tools")
        check_choice(chat.tool_choice, memo.get(("names", tools), partial(check_tools, tools)))

    def _thought(self, chat: Chat, tokens: list[int]) -> Thought:
        if not self.reasons:
            return Thought.NONE
        if chat.continues and chat.messages[-1]["content"]:
            return Thought.NONE
        if chat.continues and chat.messages[-1].get("reasoning_content"):
            return Thought.CONTINUED
        tail = b"".join(map(self.tokenizer.piece, tokens[-16:])).decode(errors="replace")
        if tail.rstrip().endswith(THINK_END):
            return Thought.CLOSED if tail.endswith(THINK_END) else Thought.NONE
        return Thought.OPEN if tail.rstrip().endswith(THINK) else Thought.POSSIBLE

    def _check_size(self, field: str, characters: int) -> None:
        """Refuses, without the cost of tokenizing it, text that cannot possibly fit."""
        fewest = -(-characters // self.tokenizer.longest_token)
        if fewest > self._spec.max_context:
            raise ContextOverflow(field, self._spec.max_context, fewest, is_exact=False)


def _own_template(spec: ModelSpec, tokenizer: Vocabulary) -> ChatTemplate | None:
    """None where Kimi's built-in format takes its place."""
    template = ChatTemplate(Path(spec.folder), spec.chat_template)
    is_built_in = spec.architecture.family == "kimi_k25" or not template.source
    if spec.chat_template or not (is_built_in and isinstance(tokenizer, KimiTokenizer)):
        return template
    if spec.tool_format not in (None, "kimi"):
        raise SetupError(
            f"{spec.name} has Kimi's chat format, and cannot use `tool_format` {spec.tool_format}. "
            "Leave it out, or give a `chat_template` too."
        )
    return None
