"""Kimi K2.5's built-in chat format. Special tokens are placed by id, so no text can become one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from baton.errors import SetupError
from baton.specs import ModelSpec
from baton.vocabulary.base import Progress, Vocabulary
from router.chat.account_cache import AccountCache
from router.chat.kimi_call_ids import with_kimi_ids
from router.chat.prompts.kimi_tools import declare_tools
from router.chat.prompts.normalize import first_with_reasoning
from router.chat.prompts.template_probe import TemplateFeatures
from router.chat.token_counter import TokenCounter, cached_tokens
from router.chat.tool_formats import KIMI
from router.request import Chat, ImagePart
from router.thread_pool.checkpoints import checked

_Parts = Iterator[str | int]

_TEXT_TOKENS = (
    *("<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "<|im_end|>"),
    *("<think>", "</think>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
)
_MEDIA_TOKENS = ("<|media_begin|>", "<|media_content|>", "<|media_end|>")
_OPENERS = {"user": "<|im_user|>", "assistant": "<|im_assistant|>"}


class KimiFormat:
    features = TemplateFeatures(tool_format=KIMI, prints_ids=True)

    def __init__(self, spec: ModelSpec, tokenizer: Vocabulary) -> None:
        self._tokenizer = tokenizer
        self._ids = tokenizer.control_tokens
        self._vision = spec.architecture.vision
        needed = (*_TEXT_TOKENS, *(_MEDIA_TOKENS if self._vision else ()))
        if missing := [name for name in needed if name not in self._ids]:
            raise SetupError(
                f"tokenizer_config.json in {spec.folder} lacks tokens of Kimi's chat format: "
                f"{', '.join(missing)}."
            )

    def encode(self, chat: Chat, cache: AccountCache, counter: TokenCounter) -> list[int]:
        parts = list(checked(self._conversation(chat, cache)))
        counter.begin(sum(len(part) for part in parts if isinstance(part, str)))
        encode = partial(cached_tokens, cache, self._encode)
        return self._tokenizer.encode_parts(parts, counter, encode)

    def _encode(self, text: str, progress: Progress) -> list[int]:
        return self._tokenizer.intern(self._tokenizer.encode_plain(text, progress))

    def _conversation(self, chat: Chat, cache: AccountCache) -> _Parts:
        yield from self._declaration(chat.tools, cache)
        messages = with_kimi_ids(chat.messages)
        last = messages.pop() if chat.continues else {}
        first_kept = first_with_reasoning(chat, messages)
        loaded: list[dict[str, Any]] = []
        for index, message in enumerate(messages):
            if message["role"] != "tool":  # the results of parallel calls must stay adjacent
                yield from self._declaration(loaded, cache)
                loaded = []
            loaded += message.get("tools", ())
            if message["content"] or message["role"] != "system" or "tools" not in message:
                yield from self._message(message, keep_reasoning=index >= first_kept)
        yield from self._declaration(loaded, cache)
        if last or chat.variables.get("add_generation_prompt", True):
            yield from self._reply_so_far(last, chat.is_instant)

    def _declaration(self, tools: list[dict[str, Any]], cache: AccountCache) -> _Parts:
        if tools:
            yield from self._header("system", "tool_declare")
            yield cache.get(("declared", tools), partial(declare_tools, tools))
            yield self._ids["<|im_end|>"]

    def _reply_so_far(self, message: dict[str, Any], is_instant: bool) -> _Parts:
        """The generation prompt, and the message to continue if there is one."""
        yield from self._header("assistant", message.get("name") or "assistant")
        yield self._ids["<think>"]
        yield "" if is_instant else message.get("reasoning_content", "")
        if is_instant or message.get("content"):
            yield self._ids["</think>"]
            yield from self._content(message.get("content", ""))

    def _header(self, role: str, name: str) -> _Parts:
        yield from (self._ids[_OPENERS.get(role, "<|im_system|>")], name)
        yield self._ids["<|im_middle|>"]

    def _message(self, message: dict[str, Any], keep_reasoning: bool) -> _Parts:
        role = message["role"]
        yield from self._header(role, message.get("name") or role)
        if role == "assistant":
            reasoning = message.get("reasoning_content", "") if keep_reasoning else ""
            yield from (self._ids["<think>"], reasoning, self._ids["</think>"])
        elif role == "tool":
            yield f"## Return of {message.get('tool_call_id', '')}\n"
        yield from self._content(message["content"])
        if role == "assistant" and message.get("tool_calls"):
            yield self._ids["<|tool_calls_section_begin|>"]
            for call in message["tool_calls"]:
                yield from self._call(call)
            yield self._ids["<|tool_calls_section_end|>"]
        yield self._ids["<|im_end|>"]

    def _content(self, content: str | list[str | ImagePart]) -> _Parts:
        for part in [content] if isinstance(content, str) else content:
            if isinstance(part, str):
                yield part
            else:
                assert self._vision
                begin, middle, end = (self._ids[name] for name in _MEDIA_TOKENS)
                yield from (begin, "image", middle, self._vision.token, end, "\n")

    def _call(self, call: dict[str, Any]) -> _Parts:
        yield from (self._ids["<|tool_call_begin|>"], call["id"])
        yield from (self._ids["<|tool_call_argument_begin|>"], call["function"]["arguments"])
        yield self._ids["<|tool_call_end|>"]
