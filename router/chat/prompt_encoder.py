"""Turns a request's prompt (a chat, a text or token ids) into token ids and images."""

from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from datetime import date
from functools import partial
from itertools import takewhile
from pathlib import Path

from baton.errors import SetupError
from baton.messages import Image
from baton.specs import ModelSpec
from baton.tool_format_names import ToolFormatName
from baton.vocabulary.base import Vocabulary
from baton.vocabulary.kimi import KimiTokenizer
from baton.vocabulary.load import load_vocabulary
from router.chat.account_cache import AccountCache
from router.chat.harmony_markers import MESSAGE
from router.chat.prompts.chat_template import ChatTemplate
from router.chat.prompts.deepseek_template import deepseek_template
from router.chat.prompts.harmony_format import HarmonyFormat, is_harmony
from router.chat.prompts.jinja_format import JinjaFormat
from router.chat.prompts.kimi_format import KimiFormat
from router.chat.prompts.normalize import normalized
from router.chat.prompts.template_probe import THINK, THINK_END, Json
from router.chat.replies.reasoning_parser import ThinkState
from router.chat.replies.reply_spec import ReplySpec, ReplySpecBuilder
from router.chat.token_counter import TokenCounter
from router.chat.tool_checks import check_choice, check_tools
from router.chat.tool_formats import HARMONY
from router.errors import ContextOverflow, RequestError, invalid
from router.images.processor import MultimodalProcessor, Source
from router.limits import check_nesting
from router.request import Chat, Request, ToolChoice
from router.thread_pool.checkpoints import checked

_CACHE_BYTES = 128 << 20  # about 150 conversations of 100k tokens
_CHECKED_IDS = 1 << 14
_OTHER_SESSION = {"role": "user", "content": "\N{SECTION SIGN}"}
_UNKNOWN_FORMAT = (
    "its chat template has tool calls in a format that Baton does not know. The cluster file's "
    "`tool_format` or `chat_template` can give it one"
)


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: list[Image]
    think_state: ThinkState = ThinkState.NONE
    source: Source | None = dataclass_field(default=None, compare=False)  # only of a chat


class PromptEncoder:
    """Only the chat format can produce a special token. One typed in a message stays text."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        folder = Path(spec.folder)
        self.tokenizer = load_vocabulary(folder)
        if self.tokenizer.size > spec.architecture.vocab_size:
            raise SetupError(
                f"The tokenizer in {spec.folder} has {self.tokenizer.size} tokens, but config.json "
                f"gives vocab_size {spec.architecture.vocab_size}."
            )
        self._cache = AccountCache(_CACHE_BYTES)
        self.template = ChatTemplate(folder, spec.chat_template)
        self._format = _load_format(spec, self.tokenizer, self.template)
        features = self._format.features
        self.reasons, self.tool_format = features.reasons, features.tool_format
        self._reply_specs = ReplySpecBuilder(self.tokenizer, features)
        self.media = MultimodalProcessor(spec, self.tokenizer)

    def encode(
        self,
        prompt: Chat | str | list[int],
        field: str,
        account: str = "",
        *,
        limit: int | None = None,
        adds_special_tokens: bool = True,
    ) -> Prompt:
        """Stops at a prompt that is far over `limit`. Remote images must have been fetched."""
        tokenizer = self.tokenizer
        counter = TokenCounter(field, self._spec.max_context, limit, tokenizer.longest_token)
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, field, self._cache.for_account(account), counter)
        if isinstance(prompt, str):
            counter.begin(len(prompt))
            tokens = tokenizer.encode(prompt, counter, add_special_tokens=adds_special_tokens)
            return Prompt(tokens, [])
        self.check_ids(prompt, field)
        return Prompt(prompt, [])

    def extend(self, prompt: Prompt, messages: list[Json], account: str = "") -> Prompt:
        """Encodes a prompt's chat with more messages, of text. No image is decoded again."""
        assert prompt.source
        chat, context = prompt.source.chat, self._spec.max_context
        chat = replace(chat, messages=[*chat.messages, *messages])
        source = prompt.source._replace(chat=normalized(chat, "", self._format.features))
        counter = TokenCounter("", context, context, self.tokenizer.longest_token)
        tokenize = partial(
            self._format.encode, cache=self._cache.for_account(account), counter=counter
        )
        tokens, images = self.media.encode_again(source, prompt.images, tokenize)
        if len(tokens) >= context:
            raise ContextOverflow("", context, len(tokens))
        return Prompt(tokens, images)

    def shared_tokens(self, chat: Chat, tokens: list[int], account: str = "") -> int:
        """How many of the chat's `tokens` begin every chat with its system prompt and tools."""
        system = list(takewhile(lambda message: message["role"] == "system", chat.messages))

        def count() -> int:
            other = replace(chat, messages=[*system, _OTHER_SESSION], continues=False)
            try:
                theirs = self.encode(replace(other, tool_choice=ToolChoice()), "", account).tokens
            except RequestError:  # the template needs more of the conversation
                return 0
            pairs = checked(enumerate(zip(tokens, theirs, strict=False)))
            common = next((at for at, (a, b) in pairs if a != b), min(len(tokens), len(theirs)))
            return max(0, common - 1)  # the last one may merge with the start of a user's text

        switches = chat.variables, chat.thinking, chat.effort, chat.keeps_reasoning
        key = "shared", system, chat.tools, switches, date.today()  # some templates print the date
        return min(self._cache.for_account(account).get(key, count), len(tokens))

    def reply_spec(self, request: Request, prompt: Prompt) -> ReplySpec:
        return self._reply_specs.build(request, prompt.think_state)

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
        for at in checked(range(0, len(tokens), _CHECKED_IDS)):
            some = tokens[at : at + _CHECKED_IDS]
            if not 0 <= min(some) <= max(some) < size:
                raise invalid(field, f"token ids must be from 0 to {size - 1}")

    def _encode_chat(
        self, chat: Chat, field: str, cache: AccountCache, counter: TokenCounter
    ) -> Prompt:
        self._check_tools(chat, cache)
        chat = normalized(chat, field, self._format.features)
        tokenize = partial(self._tokenize, cache=cache, counter=counter)
        tokens, images, source = self.media.encode(chat, field, tokenize)
        think_state = self._think_state(chat, tokens)
        if think_state is ThinkState.OPEN and chat.is_instant:  # the template cannot turn it off
            tokens, think_state = tokens + self.tokenizer.encode(THINK_END), ThinkState.CLOSED
        return Prompt(tokens, images, think_state, source)

    def _tokenize(self, chat: Chat, cache: AccountCache, counter: TokenCounter) -> list[int]:
        tokens = self._format.encode(chat, cache, counter)
        if chat.variables.get("documents"):
            bare = replace(chat, variables=chat.variables | {"documents": None})
            if self._format.encode(bare, cache, counter) == tokens:
                complaint = "this model's chat template does not show them; put them in a message"
                raise invalid("documents", complaint)
        return tokens

    def _check_tools(self, chat: Chat, cache: AccountCache) -> None:
        tools = chat.callable_tools
        if tools and not self.tool_format:
            raise invalid("tools", f"{self._spec.name} {self.describe_tools()}")
        for message in checked(chat.messages):
            if "tools" in message:
                check_nesting(message["tools"], "tools")
        check_choice(chat.tool_choice, cache.get(("names", tools), partial(check_tools, tools)))

    def _think_state(self, chat: Chat, tokens: list[int]) -> ThinkState:
        if not self.reasons:
            return ThinkState.NONE
        if chat.continues and chat.messages[-1]["content"]:
            return ThinkState.NONE
        if chat.continues and chat.messages[-1].get("reasoning_content"):
            return ThinkState.CONTINUED
        tail = b"".join(map(self.tokenizer.piece, tokens[-16:])).decode(errors="replace")
        if self.tool_format is HARMONY and chat.is_instant:
            return ThinkState.NONE if tail.endswith(MESSAGE) else ThinkState.CLOSED
        if self.tool_format is HARMONY:
            return ThinkState.POSSIBLE
        if tail.rstrip().endswith(THINK_END):
            return ThinkState.CLOSED if tail.endswith(THINK_END) else ThinkState.NONE
        return ThinkState.OPEN if tail.rstrip().endswith(THINK) else ThinkState.POSSIBLE


def _load_format(
    spec: ModelSpec, tokenizer: Vocabulary, template: ChatTemplate
) -> JinjaFormat | KimiFormat:
    folder, family = Path(spec.folder), spec.architecture.family
    is_built_in = not spec.chat_template and (family == "kimi_k25" or not template.source)
    if is_built_in and isinstance(tokenizer, KimiTokenizer):
        _check_tool_format(spec, "kimi", "Kimi's")
        return KimiFormat(spec, tokenizer)
    if is_built_in and family == "deepseek_v32":
        template = ChatTemplate(folder, deepseek_template(folder))
    if is_harmony(tokenizer, template):
        _check_tool_format(spec, "harmony", "the Harmony")
        return HarmonyFormat(spec, tokenizer, template)
    if spec.tool_format == "harmony":
        raise SetupError(
            f"{spec.name} cannot use `tool_format` harmony, since its tokenizer or its chat "
            "template is not in that format."
        )
    return JinjaFormat(spec, tokenizer, template)


def _check_tool_format(spec: ModelSpec, own: ToolFormatName, title: str) -> None:
    if spec.tool_format not in (None, own):
        raise SetupError(
            f"{spec.name} has {title} chat format, and cannot use `tool_format` "
            f"{spec.tool_format}. Leave it out, or give a `chat_template` too."
        )
