"""Encodes a chat through the model's own template, keeping typed control tokens as text."""

import secrets
from collections.abc import Callable
from itertools import groupby
from typing import Any

from baton.specs import ModelSpec
from router.chat.declarations import sort_keys, typescript
from router.chat.kimi_tokenizer import KimiTokenizer
from router.chat.template import ChatTemplate
from router.chat.vocabulary import Vocabulary
from router.request import Chat, ImagePart


class JinjaFormat:
    def __init__(self, spec: ModelSpec, tokenizer: Vocabulary, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        vision, family = spec.architecture.vision, spec.architecture.family
        self._is_kimi = isinstance(tokenizer, KimiTokenizer) or family.startswith("kimi")
        self._joint = "" if vision or self._is_kimi else "\n"
        # Idefics3's templates loop over content, and some would drop a string.
        self._wants_parts = bool(vision and vision.kind == "siglip")

    def encode(self, chat: Chat, check_size: Callable[[int], None]) -> list[int]:
        variables = self._variables(chat)
        plain = self._template.render(variables)
        check_size(len(plain))
        # A marker goes inside each typed control token, so that it is no longer recognised.
        # Digits come through a template's escaping and changes of case.
        marker = str(10**30 + secrets.randbelow(10**30))
        masked = self._mask(variables, marker)
        if masked == variables:
            return self._tokenizer.encode(plain)
        parts = self._tokenizer.split(self._template.render(masked))
        return self._tokenizer.encode_parts(
            part.replace(marker, "") if isinstance(part, str) else part for part in parts
        )

    def _variables(self, chat: Chat) -> dict[str, Any]:
        messages = [m | {"content": self._content(m["content"])} for m in chat.messages]
        variables = chat.variables | {"messages": messages}
        if chat.is_instant:
            variables |= {"thinking": False, "enable_thinking": False}
        if chat.tools and self._is_kimi:
            variables |= {"tools": sort_keys(chat.tools), "tools_ts_str": typescript(chat.tools)}
        elif chat.tools:
            variables["tools"] = chat.tools
        return variables

    def _content(self, content: str | list[str | ImagePart]) -> str | list[dict[str, str]]:
        """Texts are joined here, or a control token could be typed in two halves."""
        parts = []
        given: list[str | ImagePart] = [content] if isinstance(content, str) else content or [""]
        for is_text, run in groupby(given, lambda part: isinstance(part, str)):
            if is_text:
                parts.append({"type": "text", "text": self._joint.join(map(str, run))})
            else:
                parts += [{"type": "image"} for _ in run]
        if self._wants_parts or any(part["type"] == "image" for part in parts):
            return parts
        return parts[0]["text"]

    def _mask(self, value: Any, marker: str) -> Any:
        if isinstance(value, str):
            pattern = self._tokenizer.control_pattern
            return pattern.sub(lambda found: found[0][0] + marker + found[0][1:], value)
        if isinstance(value, list):
            return [self._mask(item, marker) for item in value]
        if isinstance(value, dict):
            return {self._mask(k, marker): self._mask(v, marker) for k, v in value.items()}
        return value
