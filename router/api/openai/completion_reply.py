"""Builds the replies of OpenAI's text completions, which may begin with their prompts."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import astuple

from baton.vocabulary.offsets import TextOffsets
from router.api.http.types import Json
from router.api.openai import reply_types as types
from router.api.openai.replies import OpenAiReply, ReplyStyle
from router.api.openai.shown_prompts import echoed_logprobs, echoed_text
from router.model import Model
from router.prompt_log import PromptLog
from router.request import Delta, Usage


class _Prompt(NamedTuple):
    """What a choice shows of its prompt."""

    text: str = ""
    logprobs: types.CompletionLogprobs | None = None
    prompt_logprobs: types.PromptLogprobs | UnsetType = UNSET


class CompletionReply(OpenAiReply):
    id_prefix, chunk_object, whole_type = "cmpl", "text_completion", types.Completion

    def __init__(self, request_id: str, model: Model, style: ReplyStyle) -> None:
        super().__init__(request_id, model, style)
        self._offsets = defaultdict[int, TextOffsets](TextOffsets)  # by choice
        self._prompts: dict[int, _Prompt] = {}  # by choice, until they are sent

    def opening(self, choices: int, usage: Usage) -> Iterator[Json]:
        return iter(())

    def whole(self, choices: list[Delta], usage: Usage) -> Struct:
        self._render_prompts(choices)
        return super().whole(choices, usage)

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        self._render_prompts(deltas)
        echoes = [self._echo_chunk(index, prompt) for index, prompt in self._prompts.items()]
        self._prompts = {}
        return echoes + super().chunks(deltas, usage)

    def _render_prompts(self, deltas: list[Delta]) -> None:
        """Comes before any offset moves, since the job may be stopped in it and run again."""
        logs = {delta.choice: delta.prompt_log for delta in deltas if delta.prompt_log}
        rendered = {log: self._render(log) for log in set(logs.values())}
        self._prompts = {index: rendered[log] for index, log in logs.items()}
        for index, prompt in self._prompts.items():
            self._offsets[index] = TextOffsets(len(prompt.text))

    def _render(self, log: PromptLog) -> _Prompt:
        style, logprobs = self._style, None
        if style.echoes and style.logprobs is not None:
            logprobs = echoed_logprobs(log, style.logprobs, self._tokenizer, self._name)
        text = echoed_text(log, self._tokenizer) if style.echoes else ""
        return _Prompt(text, logprobs, self._prompt_logprobs(log))

    def _echo_chunk(self, index: int, prompt: _Prompt) -> Json:
        choice = self._choice(Delta(index)) | {"text": prompt.text, "logprobs": prompt.logprobs}
        return self._chunk_head | {"choices": [choice]}

    def _whole_choice(self, delta: Delta) -> Struct:
        prompt, choice = self._prompts.get(delta.choice, _Prompt()), self._choice(delta)
        if prompt.logprobs:
            own = choice["logprobs"] or types.CompletionLogprobs([], [], [], [])
            columns = zip(astuple(prompt.logprobs), astuple(own), strict=True)
            choice["logprobs"] = types.CompletionLogprobs(*(a + b for a, b in columns))
        text = prompt.text + delta.text
        return types.CompletionChoice(text, prompt_logprobs=prompt.prompt_logprobs, **choice)

    def _chunk_text(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Struct:
        result = types.CompletionLogprobs([], [], [], [])
        offsets = self._offsets[delta.choice]
        for token, found in delta.logprobs:
            result.tokens.append(self._name(token))
            result.token_logprobs.append(found.chosen)
            result.top_logprobs.append({self._name(other): value for other, value in found.top})
            result.text_offset.append(offsets.place(self._tokenizer.visible_piece(token)))
        return result
