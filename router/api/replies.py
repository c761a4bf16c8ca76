"""The shapes of replies, whole and streamed."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeAlias

from router.chat.vocabulary import Vocabulary
from router.errors import Problem, RequestError
from router.request import Delta, Usage

Json: TypeAlias = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: str, model: str, tokenizer: Vocabulary, usage_chunk: bool) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{request}",
            "created": int(time.time()),
            "model": model,
        }
        self._chunk_head = self._head | {"object": self.chunk_object}
        self._tokenizer = tokenizer
        self._usage_chunk = usage_chunk

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        rendered = [self._choice(choice) | self._whole_text(choice) for choice in choices]
        return self._head | {
            "object": self.whole_object,
            "choices": rendered,
            "usage": _usage(usage),
        }

    @abstractmethod
    def opening(self, choices: int) -> Iterator[Json]: ...

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        """`usage` comes with the last deltas."""
        chunks = [self._chunk(part) for delta in deltas for part in _text_then_finish(delta)]
        if usage and self._usage_chunk:
            chunks.append(self._chunk_head | {"choices": [], "usage": _usage(usage)})
        elif usage:
            chunks[-1]["usage"] = _usage(usage)
        return chunks

    def _chunk(self, delta: Delta) -> Json:
        return self._chunk_head | {"choices": [self._choice(delta) | self._chunk_text(delta)]}

    def _choice(self, delta: Delta) -> Json:
        logprobs = self._logprobs(delta) if delta.logprobs else None
        return {"index": delta.choice, "logprobs": logprobs, "finish_reason": delta.finish}

    def _name(self, token: int) -> str:
        return self._tokenizer.piece(token).decode(errors="backslashreplace")

    @abstractmethod
    def _whole_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, choices: int) -> Iterator[Json]:
        for index in range(choices):
            choice = self._choice(Delta(index)) | {"delta": {"role": "assistant", "content": ""}}
            yield self._chunk_head | {"choices": [choice]}

    def _whole_text(self, delta: Delta) -> Json:
        return {"message": {"role": "assistant", "content": delta.text, "refusal": None}}

    def _chunk_text(self, delta: Delta) -> Json:
        return {"delta": {} if delta.finish else {"content": delta.text}}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = list(self._tokenizer.piece(token))
            return {"token": self._name(token), "logprob": logprob, "bytes": piece}

        content = [
            entry(token, found.chosen) | {"top_logprobs": [entry(*other) for other in found.top]}
            for token, found in delta.logprobs
        ]
        return {"content": content, "refusal": None}


class RunReply(ChatReply):
    """A chat completion in the Workers AI envelope. Its stream ends with a frame of totals."""

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        result = super().whole(choices, usage)
        return {"result": result, "success": True, "errors": [], "messages": []}

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        tail = [{"response": "", "usage": _usage(usage)}] if usage else []
        return super().chunks(deltas, usage) + tail


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, request: str, model: str, tokenizer: Vocabulary, usage_chunk: bool, echo: str
    ) -> None:
        super().__init__(request, model, tokenizer, usage_chunk)
        self._echo = echo
        self._offsets: dict[int, int] = {}

    def opening(self, choices: int) -> Iterator[Json]:
        if self._echo:
            yield from (self._chunk(Delta(index, self._echo)) for index in range(choices))

    def _whole_text(self, delta: Delta) -> Json:
        return {"text": self._echo + delta.text}

    def _chunk_text(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> Json:
        offsets, offset = [], self._offsets.get(delta.choice, 0)
        for token, _ in delta.logprobs:
            offsets.append(offset)
            # A character is counted at its first byte.
            offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.visible_piece(token))
        self._offsets[delta.choice] = offset
        return {
            "tokens": [self._name(token) for token, _ in delta.logprobs],
            "token_logprobs": [found.chosen for _, found in delta.logprobs],
            "top_logprobs": [
                {self._name(other): logprob for other, logprob in found.top}
                for _, found in delta.logprobs
            ],
            "text_offset": offsets,
        }


def openai_error(error: RequestError) -> Json:
    problem = error.problem
    fields = {"message": error.message, "type": problem.kind, "param": error.field}
    return {"error": fields | {"code": problem.code}}


def error_reply(error: RequestError, *, run_route: bool) -> tuple[int, Json]:
    """The status and body. Off the run route, the body has the keys of both APIs."""
    errors = [{"code": error.problem.number, "message": error.message}]
    body: Json = {"errors": errors, "success": False, "result": {}, "messages": []}
    if run_route:
        return 413 if error.problem is Problem.TOO_LONG else error.problem.status, body
    return error.problem.status, openai_error(error) | body


def _text_then_finish(delta: Delta) -> Iterator[Delta]:
    if delta.text or delta.logprobs:
        yield Delta(delta.choice, delta.text, delta.logprobs)
    if delta.finish:
        yield Delta(delta.choice, finish=delta.finish)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
