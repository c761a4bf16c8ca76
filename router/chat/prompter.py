"""Makes a request's prompt into token ids."""

import re
import secrets
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.specs import ModelSpec
from router.chat.template import ChatTemplate
from router.chat.tokenizer import Tokenizer
from router.errors import invalid, too_long
from router.request import Chat


class Prompter:
    """Only the template can produce a control token: one typed in a message stays text."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.tokenizer = Tokenizer(Path(spec.folder))
        self._template = ChatTemplate(Path(spec.folder))
        if self.tokenizer.size > spec.architecture.vocab_size:
            raise SetupError(
                f"The tokenizer in {spec.folder} has {self.tokenizer.size} tokens, but config.json "
                f"gives vocab_size {spec.architecture.vocab_size}."
            )
        names = sorted(self.tokenizer.control_tokens, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def encode(self, prompt: Chat | str | list[int], field: str) -> list[int]:
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, field)
        if isinstance(prompt, str):
            self._check_size(prompt, field)
            return self.tokenizer.encode(prompt, add_special_tokens=True)
        self.check_ids(prompt, field)
        return prompt

    def check_ids(self, tokens: list[int], field: str) -> None:
        size = self._spec.architecture.vocab_size
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise invalid(field, f"token ids must be from 0 to {size - 1}")

    def _encode_chat(self, chat: Chat, field: str) -> list[int]:
        plain = self._template.render(chat)
        self._check_size(plain, field)
        # A marker goes inside each typed control token, so that it is no longer recognised.
        marker = f"\ue000{secrets.token_hex(8)}"
        masked = Chat(self._mask(chat.messages, marker), self._mask(chat.variables, marker))
        if masked == chat:
            return self.tokenizer.encode(plain)
        tokens = []
        for index, part in enumerate(self._control.split(self._template.render(masked))):
            if index % 2:
                tokens.append(self.tokenizer.control_tokens[part])
            else:
                tokens += self.tokenizer.encode_plain(part.replace(marker, ""))
        return tokens

    def _mask(self, value: Any, marker: str) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda found: found[0][0] + marker + found[0][1:], value)
        if isinstance(value, list):
            return [self._mask(item, marker) for item in value]
        if isinstance(value, dict):
            return {self._mask(k, marker): self._mask(v, marker) for k, v in value.items()}
        return value

    def _check_size(self, text: str, field: str) -> None:
        """Refuses, without the cost of tokenizing it, text that cannot possibly fit."""
        if len(text) > self._spec.max_context * self.tokenizer.longest_token:
            raise too_long(field, self._spec.max_context)
