"""Builds OpenAI's chat replies, and what completions share. Streamed chunks are plain dicts."""

import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec
from msgspec import UNSET, Struct, UnsetType

from baton.messages import Logprobs
from baton.vocabulary.base import Vocabulary
from router.api.http.delivery import Reply
from router.api.http.types import Json
from router.api.openai import reply_types as types
from router.api.openai.shown_prompts import prompt_logprobs
from router.errors import RequestError
from router.model import Model
from router.prompt_log import PromptLog
from router.request import Call, Delta, Usage


@dataclass
class ReplyStyle:
    """The request's options that affect only how the reply is presented."""

    usage_chunk: bool = False  # a stream's usage comes in a final chunk of its own
    running_usage: bool = False
    hides_reasoning: bool = False
    names_tokens_by_id: bool = False  # in log-probabilities
    is_flex: bool = False
    echoes: bool = False
    logprobs: int | None = None  # the alternatives beside each echoed token
    prompt_logprobs: int | None = None


class OpenAiReply(Reply):
    ending = b"data: [DONE]\n\n"
    id_prefix: str
    chunk_object: str
    whole_type: Callable[..., Struct]

    def __init__(self, request_id: str, model: Model, style: ReplyStyle) -> None:
        name, now = model.spec.name, int(time.time())
        self._head = {"id": f"{self.id_prefix}-{request_id}", "created": now, "model": name}
        if style.is_flex:
            self._head["service_tier"] = "flex"
        self._chunk_head = self._head | {"object": self.chunk_object}
        self._tokenizer, self._style = model.encoder.tokenizer, style
        self.running_usage = openai_usage if style.running_usage else None

    def whole(self, choices: list[Delta], usage: Usage) -> Struct:
        head, built = self._head | _prompt_ids(choices[0]), list(map(self._whole_choice, choices))
        return self.whole_type(**head, choices=built, usage=openai_usage(usage))

    def failure(self, error: RequestError) -> list[Json]:
        return [error_chunk(error)]

    def chunks(self, deltas: list[Delta], usage: Usage | None) -> list[Json]:
        chunks = [self._chunk(part) for delta in deltas for part in self._split_by_kind(delta)]
        if usage and self._style.usage_chunk:
            chunks.append(self._chunk_head | {"choices": [], "usage": openai_usage(usage)})
        elif usage:
            chunks[-1]["usage"] = openai_usage(usage)
        return chunks

    def _chunk(self, delta: Delta) -> Json:
        choice = self._choice(delta) | self._chunk_text(delta)
        return self._chunk_head | _prompt_ids(delta) | {"choices": [choice]}

    def _choice(self, delta: Delta) -> Json:
        """Returns the fields that a streamed choice and a non-streamed choice share."""
        logprobs = self._logprobs(delta) if delta.logprobs else None
        choice = {"index": delta.choice, "logprobs": logprobs, "finish_reason": delta.finish}
        # vLLM puts `prompt_token_ids` beside a chat's choices, and SGLang puts it inside them.
        if delta.tokens or delta.prompt:
            return choice | {"token_ids": delta.tokens} | _prompt_ids(delta)
        return choice

    def _prompt_logprobs(self, log: PromptLog | None) -> types.PromptLogprobs | UnsetType:
        count = self._style.prompt_logprobs
        return prompt_logprobs(log, count, self._name) if log and count is not None else UNSET

    def _name(self, token: int) -> str:
        if self._style.names_tokens_by_id:
            return f"token_id:{token}"
        return token_names(self._tokenizer, [token])[0]

    def _split_by_kind(self, delta: Delta) -> Iterator[Delta]:
        """Clients read one kind of output per chunk, and end a tool call at any other kind."""
        index, shows_reasoning = delta.choice, delta.reasoning and not self._style.hides_reasoning
        parts = [Delta(index, reasoning=delta.reasoning)] if shows_reasoning else []
        parts += [Delta(index, delta.text)] if delta.text else []
        parts += [Delta(index, calls=[call]) for call in delta.calls]
        if delta.logprobs or delta.tokens or delta.prompt:
            parts = parts or [Delta(index)]
            last = parts[-1]
            last.logprobs, last.tokens, last.prompt = delta.logprobs, delta.tokens, delta.prompt
        yield from parts
        if delta.finish:
            yield Delta(index, finish=delta.finish)

    @abstractmethod
    def _whole_choice(self, delta: Delta) -> Struct: ...

    @abstractmethod
    def _chunk_text(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Struct: ...


class ChatReply(OpenAiReply):
    id_prefix, chunk_object, whole_type = "chatcmpl", "chat.completion.chunk", types.ChatCompletion

    def whole(self, choices: list[Delta], usage: Usage) -> Struct:
        scores = self._prompt_logprobs(choices[0].prompt_log)
        return msgspec.structs.replace(super().whole(choices, usage), prompt_logprobs=scores)

    def opening(self, choices: int, usage: Usage) -> Iterator[Json]:
        for index in range(choices):
            choice = self._choice(Delta(index)) | {"delta": {"role": "assistant", "content": ""}}
            yield self._chunk_head | {"choices": [choice]}

    def _whole_choice(self, delta: Delta) -> Struct:
        fields = {} if self._style.hides_reasoning else _reasoning(delta)
        fields |= self._calls(delta.calls, whole=True)
        message = types.ChatMessage(delta.text or (None if delta.calls else ""), None, **fields)
        return types.ChatChoice(message, **self._choice(delta))

    def _chunk_text(self, delta: Delta) -> Json:
        new = _reasoning(delta) | self._calls(delta.calls, whole=False)
        return {"delta": new or ({} if delta.finish else {"content": delta.text})}

    def _calls(self, calls: list[Call], *, whole: bool) -> Json:
        return {"tool_calls": list(map(_call if whole else _call_chunk, calls))} if calls else {}

    def _logprobs(self, delta: Delta) -> Struct:
        content = [token_logprob(*each, self._tokenizer, self._name) for each in delta.logprobs]
        return types.ChatLogprobs(content, None)


class FunctionsReply(ChatReply):
    """Answers clients that send the deprecated `functions`: at most one call, with no id."""

    def _choice(self, delta: Delta) -> Json:
        finish = "function_call" if delta.finish == "tool_calls" else delta.finish
        return super()._choice(delta) | {"finish_reason": finish}

    def _calls(self, calls: list[Call], *, whole: bool) -> Json:
        return {"function_call": _call_chunk(calls[0])["function"]} if calls else {}


def error_reply(error: RequestError) -> tuple[int, Json]:
    problem = error.problem
    detail = types.ErrorDetail(error.message, problem.kind, error.field, problem.code)
    body = types.Error({}, False, [types.NumberedError(problem.number, error.message)], [], detail)
    return problem.status, msgspec.to_builtins(body)


def error_chunk(error: RequestError) -> Json:
    return {"error": error_reply(error)[1]["error"]}


def openai_usage(usage: Usage) -> types.CompletionUsage:
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    cached = types.PromptTokensDetails(usage.cached_tokens)
    reasoning = types.CompletionTokensDetails(usage.reasoning_tokens)
    return types.CompletionUsage(prompt, completion, prompt + completion, cached, reasoning)


def token_names(tokenizer: Vocabulary, tokens: list[int]) -> list[str]:
    return [tokenizer.piece(token).decode(errors="backslashreplace") for token in tokens]


def token_logprob(
    token: int, found: Logprobs, tokenizer: Vocabulary, name: Callable[[int], str]
) -> types.TokenLogprob:
    top = [types.TopLogprob(name(t), value, list(tokenizer.piece(t))) for t, value in found.top]
    return types.TokenLogprob(name(token), found.chosen, list(tokenizer.piece(token)), top)


def _prompt_ids(delta: Delta) -> Json:
    return {"prompt_token_ids": delta.prompt} if delta.prompt else {}


def _reasoning(delta: Delta) -> Json:
    """Clients written for Kimi K2.5 read one of these keys, and those for K2.6 read the other."""
    text = delta.reasoning
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _call(call: Call) -> types.ChatToolCall:
    call_id, name = call.id or "", call.name or ""
    if call.is_custom:
        return types.ChatToolCall(call_id, "custom", custom={"name": name, "input": call.arguments})
    return types.ChatToolCall(call_id, "function", types.CalledFunction(name, call.arguments))


def _call_chunk(call: Call) -> Json:
    """A call's first chunk has all its fields. Later chunks only add to its arguments."""
    if call.name is not None:
        return {"index": call.index} | msgspec.to_builtins(_call(call))
    kind, key = ("custom", "input") if call.is_custom else ("function", "arguments")
    return {"index": call.index, kind: {key: call.arguments}}
