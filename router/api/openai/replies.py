"""The shapes of OpenAI's chat and text replies, whole and streamed."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from baton.vocabulary.base import Vocabulary
from router.api.http.delivery import Json, Reply
from router.errors import RequestError
from router.request import Call, Delta, Usage


@dataclass
class ReplyStyle:
    """What a client has asked to be shown."""

    usage_chunk: bool = False  # a stream's usage comes in a last chunk of its own
    running_usage: bool = False
    hides_reasoning: bool = False
    names_tokens_by_id: bool = False  # in log-probabilities


class _OpenAiReply(Reply):
    ending = b"data: [DONE]\n\n"
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: str, model: str, tokenizer: Vocabulary, style: ReplyStyle) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{request}",
            "created": int(time.time()),
            "model": model,
        }
        self._chunk_head = self._head | {"object": self.chunk_object}
        self._tokenizer = tokenizer
        self._style = style
        self.running_usage = openai_usage if style.running_usage else None

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        rendered = [self._choice(choice) | self._whole_text(choice) for choice in choices]
        return (
            self._head
            | _prompt_ids(choices[0])
            | {
                "object": self.whole_object,
                "choices": rendered,
                "usage": openai_usage(usage),
            }
        )

    def failure(self, error: RequestError) -> list[Json]:
        return [openai_error(error)]

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        chunks = [self._chunk(part) for delta in deltas for part in self._one_thing_each(delta)]
        if usage and self._style.usage_chunk:
            chunks.append(self._chunk_head | {"choices": [], "usage": openai_usage(usage)})
        elif usage:
            chunks[-1]["usage"] = openai_usage(usage)
        return chunks

    def _chunk(self, delta: Delta) -> Json:
        choice = self._choice(delta) | self._chunk_text(delta)
        return self._chunk_head | _prompt_ids(delta) | {"choices": [choice]}

    def _choice(self, delta: Delta) -> Json:
        logprobs = self._logprobs(delta) if delta.logprobs else None
        choice = {"index": delta.choice, "logprobs": logprobs, "finish_reason": delta.finish}
        # vLLM has the prompt's ids beside a chat's choices, and SGLang in them.
        return choice | {"token_ids": delta.tokens} | _prompt_ids(delta) if delta.tokens else choice

    def _name(self, token: int) -> str:
        if self._style.names_tokens_by_id:
            return f"token_id:{token}"
        return token_names(self._tokenizer, [token])[0]

    def _one_thing_each(self, delta: Delta) -> Iterator[Delta]:
        """Clients take one kind of output from a chunk, and end a call when they see another."""
        index, shows_reasoning = delta.choice, delta.reasoning and not self._style.hides_reasoning
        parts = [Delta(index, reasoning=delta.reasoning)] if shows_reasoning else []
        parts += [Delta(index, delta.text)] if delta.text else []
        parts += [Delta(index, calls=[call]) for call in delta.calls]
        if delta.logprobs or delta.tokens:
            parts = parts or [Delta(index)]
            last = parts[-1]
            last.logprobs, last.tokens, last.prompt = delta.logprobs, delta.tokens, delta.prompt
        yield from parts
        if delta.finish:
            yield Delta(index, finish=delta.finish)

    @abstractmethod
    def _whole_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatReply(_OpenAiReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self, choices: int, usage: Usage) -> Iterator[Json]:
        for index in range(choices):
            choice = self._choice(Delta(index)) | {"delta": {"role": "assistant", "content": ""}}
            yield self._chunk_head | {"choices": [choice]}

    def _whole_text(self, delta: Delta) -> Json:
        content = delta.text or (None if delta.calls else "")
        message = {"role": "assistant", "content": content, "refusal": None}
        reasoning = {} if self._style.hides_reasoning else _reasoning(delta)
        return {"message": message | reasoning | self._calls(delta.calls, whole=True)}

    def _chunk_text(self, delta: Delta) -> Json:
        new = _reasoning(delta) | self._calls(delta.calls, whole=False)
        return {"delta": new or ({} if delta.finish else {"content": delta.text})}

    def _calls(self, calls: list[Call], *, whole: bool) -> Json:
        entries = [({} if whole else {"index": call.index}) | _call(call) for call in calls]
        return {"tool_calls": entries} if calls else {}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(token: int, logprob: float) -> Json:
            piece = list(self._tokenizer.piece(token))
            return {"token": self._name(token), "logprob": logprob, "bytes": piece}

        content = [
            entry(token, found.chosen) | {"top_logprobs": [entry(*other) for other in found.top]}
            for token, found in delta.logprobs
        ]
        return {"content": content, "refusal": None}


class FunctionsReply(ChatReply):
    """For clients that send `functions`: one call, with no id."""

    def _choice(self, delta: Delta) -> Json:
        finish = "function_call" if delta.finish == "tool_calls" else delta.finish
        return super()._choice(delta) | {"finish_reason": finish}

    def _calls(self, calls: list[Call], *, whole: bool) -> Json:
        return {"function_call": _call(calls[0])["function"]} if calls else {}


class CompletionReply(_OpenAiReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, request: str, model: str, tokenizer: Vocabulary, style: ReplyStyle, echo: str
    ) -> None:
        super().__init__(request, model, tokenizer, style)
        self._echo = echo
        self._offsets: dict[int, int] = {}

    def opening(self, choices: int, usage: Usage) -> Iterator[Json]:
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


def error_reply(error: RequestError) -> tuple[int, Json]:
    """The status, and a body with the keys of both OpenAI and Workers AI."""
    errors = [{"code": error.problem.number, "message": error.message}]
    envelope: Json = {"errors": errors, "success": False, "result": {}, "messages": []}
    return error.problem.status, openai_error(error) | envelope


def openai_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def token_names(tokenizer: Vocabulary, tokens: list[int]) -> list[str]:
    return [tokenizer.piece(token).decode(errors="backslashreplace") for token in tokens]


def _prompt_ids(delta: Delta) -> Json:
    return {"prompt_token_ids": delta.prompt} if delta.prompt else {}


def _reasoning(delta: Delta) -> Json:
    """Kimi K2.5's clients read one name, and K2.6's the other."""
    return dict.fromkeys(
        ("reasoning_content", "reasoning") if delta.reasoning else (), delta.reasoning
    )


def _call(call: Call) -> Json:
    kind, key = ("custom", "input") if call.is_custom else ("function", "arguments")
    if call.name is None:
        return {kind: {key: call.arguments}}
    return {"id": call.id, "type": kind, kind: {"name": call.name, key: call.arguments}}
