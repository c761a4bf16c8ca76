"""Encodes a chat with the model's Jinja template. Special tokens typed by clients stay text."""

import json
import re
import secrets
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from baton.specs import ModelSpec
from baton.vocabulary.base import Progress, Vocabulary
from baton.vocabulary.kimi import KimiTokenizer
from router.chat.account_cache import AccountCache
from router.chat.kimi_call_ids import with_kimi_ids
from router.chat.prompts.chat_template import ChatTemplate
from router.chat.prompts.kimi_tools import sort_keys, typescript
from router.chat.prompts.template_probe import (
    THINK,
    THINK_END,
    Json,
    TemplateFeatures,
    history_switches,
    probe,
    thinking_switches,
)
from router.chat.prompts.template_workarounds import adapt_to_template, parts_of, with_content
from router.chat.token_counter import TokenCounter, cached_tokens
from router.errors import RequestError, invalid
from router.limits import check_nesting
from router.request import Chat
from router.thread_pool.checkpoints import checked, checkpoint

_MASKED_CHARACTERS = 1 << 14  # at a time, since a search holds the GIL
_MAX_ARGUMENT_VALUES = 1_000_000  # as in a body, where escapes hide those inside strings
_DELETION = re.compile(r"""replace\((["'])([^"'\\]+)\1, *(?:""|'')\)""")  # in a template's source


def _secret() -> str:
    """A random marker that no client sees. Digits survive escaping and changes of case."""
    return str(10**30 + secrets.randbelow(10**30))


class JinjaFormat:
    def __init__(self, spec: ModelSpec, tokenizer: Vocabulary, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        vision, family = spec.architecture.vision, spec.architecture.family
        self._is_kimi = isinstance(tokenizer, KimiTokenizer) or family.startswith("kimi")
        self._part_separator = "" if vision or self._is_kimi else "\n"
        # Idefics3's templates loop over content, and some would drop a string.
        self._wants_parts = bool(vision and vision.kind == "siglip")
        # `_mask` is inserted into each special token that a client typed, so that it is tokenized
        # as text. `_tag_mask` hides a `<think>` tag from the template but not from the tokenizer.
        self._mask, self._tag_mask, self._end_mark = _secret(), _secret(), _secret()
        self._masked_think = [
            self._mask.join(self._around_masks(tag)) for tag in (THINK, THINK_END)
        ]
        self._deleted = [word for _, word in _DELETION.findall(template.source)]
        self.features = self._detect_features(spec)

    def encode(self, chat: Chat, cache: AccountCache, counter: TokenCounter) -> list[int]:
        _check_before_rendering(chat, counter)
        text = self._text(chat, counter)
        counter.begin(len(text) - len(self._mask) * text.count(self._mask))
        tokens: list[int] = []
        for segment in self._tokenizer.segments(text, counter):
            tokens += cached_tokens(cache, self._encode, segment, counter)
        return tokens

    def _detect_features(self, spec: ModelSpec) -> TemplateFeatures:
        return probe(self._try_render, self._template.source, spec.tool_format)

    def _encode(self, text: str, progress: Progress) -> list[int]:
        if self._mask not in text:
            return self._tokenizer.intern(self._tokenizer.encode(text, progress))
        parts = self._tokenizer.split(text, progress)
        plain = (p.replace(self._mask, "") if isinstance(p, str) else p for p in parts)
        return self._tokenizer.intern(self._tokenizer.encode_parts(plain, progress))

    def _text(self, chat: Chat, counter: TokenCounter) -> str:
        features, messages = self.features, chat.messages
        if features.tool_format and features.tool_format.has_ids:
            messages = with_kimi_ids(messages)
        messages = [self._message(message, counter) for message in messages]
        variables = self._variables(chat, counter)
        chat = replace(chat, tools=self._masked(chat.tools, counter))
        if chat.continues and messages[-1]["content"]:
            return self._continued(chat, messages, variables)
        if not chat.continues:
            return self._conversation(chat, messages, variables)
        text = self._conversation(chat, messages[:-1], variables | {"add_generation_prompt": True})
        if not (reasoning := messages[-1].get("reasoning_content")):
            return text
        is_open = text.rstrip().endswith(THINK)
        return text + ("" if is_open else THINK + features.think_pad) + reasoning

    def _variables(self, chat: Chat, counter: TokenCounter) -> Json:
        return self._masked(_switches(chat, self.features), counter)

    def _continued(self, chat: Chat, messages: list[Json], variables: Json) -> str:
        """Cuts the prompt where the last message's content ends, as transformers does."""
        last = with_content(messages[-1], *parts_of(messages[-1]), f"{self._end_mark} ")
        variables = variables | {"add_generation_prompt": False}
        text = self._conversation(chat, [*messages[:-1], last], variables)
        before, found, after = text.rpartition(self._end_mark)
        if not found:
            raise invalid("messages", "the model's chat template drops the message to continue")
        return before if after.startswith(" ") else before.rstrip()  # the template trims content

    def _conversation(self, chat: Chat, messages: list[Json], variables: Json) -> str:
        features = self.features
        inlines = chat.keeps_reasoning and not chat.is_instant and not features.can_keep_reasoning
        if inlines and features.reasons:
            messages = list(map(self._with_reasoning_inline, messages))
        messages, tools = adapt_to_template(messages, chat.tools, features)
        if features.needs_null_content:
            messages = [m | {"content": m["content"] or None} if "tool_calls" in m else m
                        for m in messages]  # fmt: skip
        text = self._render(messages, **variables | {"tools": tools or variables.get("tools")})
        if inlines:  # remove the empty block that a template may put in place of dropped reasoning
            empty = rf"(?:{THINK}\n*)?{THINK_END}\n*(?=<{self._tag_mask}{THINK[1:]})"
            text = re.sub(empty, "", text).replace(self._tag_mask, "")
        return text

    def _render(self, messages: list[Json], /, **variables: Any) -> str:
        variables["messages"] = [m | {"content": self._content(m["content"])} for m in messages]
        if self._is_kimi and (tools := variables.get("tools")):
            variables |= {"tools": sort_keys(tools), "tools_ts_str": typescript(tools)}
        return self._template.render(variables)

    def _try_render(self, messages: list[Json], **variables: Any) -> str:
        try:
            return self._render(deepcopy(messages), **deepcopy(variables))
        except RequestError:
            return ""

    def _message(self, message: Json, counter: TokenCounter) -> Json:
        """Masks a message. Joining and parsing come first, as either can form a special token."""
        message = message | {"content": self._joined(message["content"])}
        if "tool_calls" in message and not self.features.takes_arguments_as_text:
            message["tool_calls"] = list(map(self._parsed_call, checked(message["tool_calls"])))
        masked = self._masked(message, counter)
        if "reasoning_content" in masked:
            masked["thinking"] = masked["reasoning_content"]  # as transformers names it too
        elif message["role"] == "assistant" and self.features.reasons:
            masked = self._with_think_unmasked(masked)
        return masked

    def _with_think_unmasked(self, message: Json) -> Json:
        """Unmasks `<think>` tags, so that the template finds reasoning left in the content."""
        first, *rest = parts_of(message)
        begin, end = self._masked_think
        if not isinstance(first, str) or end not in first:
            return message
        if first.lstrip().startswith(begin):
            first = first.replace(begin, THINK, 1)
        return with_content(message, first.replace(end, THINK_END, 1), *rest)

    def _with_reasoning_inline(self, message: Json) -> Json:
        """Writes reasoning into the content, for a template with no switch that keeps it."""
        if not (reasoning := message.get("reasoning_content")):
            return message
        pad, gap = self.features.think_pad, self.features.answer_gap
        if not message["content"]:
            gap = gap.removesuffix(self.features.call_gap)
        begin, end = (f"<{self._tag_mask}{tag[1:]}" for tag in (THINK, THINK_END))
        rest = {k: v for k, v in message.items() if k not in ("reasoning_content", "thinking")}
        return with_content(rest, begin, pad, reasoning, pad, end, gap, *parts_of(message))

    def _parsed_call(self, call: Json) -> Json:
        """Parses a past call's arguments. Truncated JSON is passed on, so the chat can go on."""
        text = call["function"]["arguments"]
        arguments = _json_object(text)
        if arguments is None:
            has_tags = self.features.tool_format and self.features.tool_format.tags
            arguments = {"arguments": text} if has_tags else text
        return call | {"function": call["function"] | {"arguments": arguments}}

    def _joined(self, content: str | list[Any]) -> str | list[Any]:
        if isinstance(content, str):
            return content
        parts: list[Any] = []
        for is_text, run in groupby(content, lambda part: isinstance(part, str)):
            items: list[Any] = list(run)
            parts += [self._part_separator.join(items)] if is_text else items
        return parts if any(parts) else ""

    def _content(self, content: str | list[Any] | None) -> str | list[Json] | None:
        if content is None:
            return None
        parts = [content] if isinstance(content, str) else content
        if not self._wants_parts and len(parts) == 1 and isinstance(parts[0], str):
            return parts[0]
        return [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
        ]

    def _masked(self, value: Any, counter: TokenCounter) -> Any:
        checkpoint()
        if isinstance(value, str):
            return self._with_deletions_masked(self._mask.join(self._around_masks(value, counter)))
        if isinstance(value, list):
            return [self._masked(item, counter) for item in value]
        if isinstance(value, dict):
            return {self._masked(k, counter): self._masked(v, counter) for k, v in value.items()}
        return value

    def _with_deletions_masked(self, text: str) -> str:
        """SmolLM3's template deletes `/think`, which could join two halves of a special token."""
        shortened = text
        for word in self._deleted:
            shortened = shortened.replace(word, "")
        if len(shortened) < len(text) and len(self._around_masks(shortened)) > 1:
            for word in self._deleted:
                text = text.replace(word, self._mask + word)
        return text

    def _around_masks(self, text: str, counter: TokenCounter | None = None) -> list[str]:
        """Cuts after the first character of each special token. One's last may begin another."""
        search, pieces, start, at = self._tokenizer.control_pattern.search, [], 0, 0
        while at < len(text):
            checkpoint()
            end = at + _MASKED_CHARACTERS
            found = search(text, at, end + self._tokenizer.longest_token)
            if not found or found.start() >= end:
                at = end
                continue
            at = found.start() + 1
            pieces.append(text[start:at])
            start = at
            if counter:
                counter.add_typed(1)
        return [*pieces, text[start:]]


def _check_before_rendering(chat: Chat, counter: TokenCounter) -> None:
    """Rendering copies the text several times, and parses the arguments of past calls."""
    parts = (part for message in checked(chat.messages) for part in parts_of(message))
    calls = (call for message in chat.messages for call in message.get("tool_calls", ()))
    arguments = [call["function"]["arguments"] for call in checked(calls)]
    counter.begin(sum(len(text) for text in chain(parts, arguments) if isinstance(text, str)))
    if sum(text.count(m) for text in checked(arguments) for m in ",[{") > _MAX_ARGUMENT_VALUES:
        complaint = f"their calls have over {_MAX_ARGUMENT_VALUES:,} commas and opening brackets"
        raise invalid("messages", complaint)


def _switches(chat: Chat, features: TemplateFeatures) -> Json:
    """The template's variables, with each thinking switch set under all of its known names."""
    given = chat.variables
    variables = {} if chat.keeps_reasoning is None else history_switches(chat.keeps_reasoning)
    if chat.effort and not chat.is_instant:
        variables["reasoning_effort"] = features.nearest_effort(chat.effort)
    if chat.thinking or any(given.get(name) is True for name in thinking_switches(True)):
        variables |= thinking_switches(True)
    return variables | given | (thinking_switches(False) if chat.is_instant else {})


def _json_object(text: str) -> Any:
    with suppress(ValueError, RecursionError, RequestError):
        value = json.loads(text.strip() or "{}")
        check_nesting(value, "arguments")
        json.dumps(value, ensure_ascii=False).encode()  # raises on a lone surrogate
        return value if isinstance(value, dict) else None
    return None
