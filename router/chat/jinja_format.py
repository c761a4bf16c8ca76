"""Encodes a chat through the model's own template, keeping typed control tokens as text."""

import secrets
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from baton.specs import ModelSpec
from baton.vocabulary.base import Vocabulary
from baton.vocabulary.kimi import KimiTokenizer
from router.chat.declarations import sort_keys, typescript
from router.chat.replies.dialects import Dialect
from router.chat.template import ChatTemplate
from router.memo import Memo
from router.request import Chat, ImagePart


class JinjaFormat:
    def __init__(
        self, spec: ModelSpec, tokenizer: Vocabulary, template: ChatTemplate, dialect: Dialect
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._dialect = dialect
        vision, family = spec.architecture.vision, spec.architecture.family
        self._is_kimi = isinstance(tokenizer, KimiTokenizer) or family.startswith("kimi")
        self._joint = "" if vision or self._is_kimi else "\n"
        # Idefics3's templates loop over content, and some would drop a string.
        self._wants_parts = bool(vision and vision.kind == "siglip")
        # A marker goes inside each typed control token, so that it is no longer recognised.
        # Digits come through a template's escaping and changes of case. It is never shown.
        self._marker = str(10**30 + secrets.randbelow(10**30))

    def encode(self, chat: Chat, memo: Memo, check_size: Callable[[int], None]) -> list[int]:
        text = self._template.render(self._variables(chat))
        check_size(len(text) - len(self._marker) * text.count(self._marker))
        tokens: list[int] = []
        for stretch in self._tokenizer.stretches(text):
            tokens += memo.get(stretch, partial(self._encode, stretch))
        return tokens

    def _encode(self, text: str) -> list[int]:
        if self._marker not in text:
            return self._tokenizer.shared(self._tokenizer.encode(text))
        parts = self._tokenizer.split(text)
        plain = (p.replace(self._marker, "") if isinstance(p, str) else p for p in parts)
        return self._tokenizer.shared(self._tokenizer.encode_parts(plain))

    def _variables(self, chat: Chat) -> dict[str, Any]:
        joined = [m | {"content": self._joined(m["content"])} for m in chat.messages]
        messages, tools = self._dialect.history(self._mask(joined), self._mask(chat.tools))
        messages = [m | {"content": self._content(m["content"])} for m in messages]
        variables = self._mask(chat.variables) | {"messages": messages}
        if chat.is_instant:
            variables |= {"thinking": False, "enable_thinking": False}
        if tools and self._is_kimi:
            variables |= {"tools": sort_keys(tools), "tools_ts_str": typescript(tools)}
        elif tools:
            variables["tools"] = tools
        return variables

    def _joined(self, content: str | list[str | ImagePart]) -> str | list[str | ImagePart]:
        """Before masking, or a control token could be typed in two halves."""
        if isinstance(content, str):
            return content
        parts: list[Any] = []
        for is_text, run in groupby(content, lambda part: isinstance(part, str)):
            items: list[Any] = list(run)
            parts += [self._joint.join(items)] if is_text else items
        return parts or ""

    def _content(self, content: str | list[str | ImagePart]) -> str | list[dict[str, Any]]:
        parts: list[Any] = [content] if isinstance(content, str) else content
        if not self._wants_parts and len(parts) == 1 and isinstance(parts[0], str):
            return parts[0]
        return [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
        ]

    def _mask(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.control_pattern.sub(self._marked, value)
        if isinstance(value, list):
            return [self._mask(item) for item in value]
        if isinstance(value, dict):
            return {self._mask(key): self._mask(item) for key, item in value.items()}
        return value

    def _marked(self, found: Any) -> str:
        return found[0][0] + self._marker + found[0][1:]
