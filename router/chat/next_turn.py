"""Predicts how a chat's next prompt will begin, from the reply as a client would send it back."""

import json
from dataclasses import dataclass, field, replace

from router.chat.account_cache import AccountCache
from router.chat.prompt_encoder import Prompt, PromptEncoder
from router.chat.prompts.template_probe import THINK_END, Json
from router.chat.prompts.template_workarounds import parts_of
from router.errors import RequestError
from router.request import (
    CUSTOM_INPUT,
    Call,
    Chat,
    Delta,
    FinishReason,
    ToolChoice,
    custom_tool,
    past_call,
)
from router.thread_pool.checkpoints import checked

_CACHE_BYTES = 1 << 20
# These stand for the next message's text, and for a reply's reasoning. Digits survive escaping.
_NEXT, _THOUGHT = "80419362755", "61738240957"
_ASK = {"role": "user", "content": "Hi"}
_TOOL = "look"


@dataclass
class Reply:
    """Collects a choice's deltas. It keeps only their strings, since an API may change a delta."""

    finish: FinishReason | None = None
    _reasoning: list[str] = field(default_factory=list)
    _text: list[str] = field(default_factory=list)
    _calls: list[tuple[Call, list[str]]] = field(default_factory=list)

    def add(self, delta: Delta) -> None:
        self._reasoning.append(delta.reasoning)
        self._text.append(delta.text)
        for call in delta.calls:
            if call.name is not None:
                self._calls.append((replace(call), []))
            self._calls[-1][1].append(call.arguments)
        self.finish = delta.finish

    @property
    def is_usable(self) -> bool:
        """A chat seldom goes on from a reply that was cut off in its reasoning or in a call."""
        if self._calls:
            return self.finish == "tool_calls"
        return self.finish is not None and any(self._text)

    def message(self) -> Json:
        calls = [_past_call(call, "".join(pieces)) for call, pieces in self._calls]
        optional = {"reasoning_content": "".join(self._reasoning), "tool_calls": calls}
        message = {"role": "assistant", "content": "".join(self._text)}
        return message | {key: value for key, value in optional.items() if value}


class NextTurnEncoder:
    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder, self._cache = encoder, AccountCache(_CACHE_BYTES)

    def encode(self, prompt: Prompt, reply: Reply, scope: str) -> Prompt | None:
        """Returns the next prompt up to the text of the message that follows `reply`.

        Returns None if that prompt will extend this one and the reply, or cannot be rendered.
        """
        assert prompt.source
        chat, message = prompt.source.chat, reply.message()
        has_calls = "tool_calls" in message
        has_reasoning = any(map(_has_reasoning, checked([message, *reversed(chat.messages)])))
        is_stripped = "reasoning_content" in message and _strips_reasoning(chat, has_calls)
        if is_stripped:
            del message["reasoning_content"]
        try:
            if not is_stripped and self._keeps(chat, has_calls, has_reasoning, scope):
                return None
            following = self._encoder.extend(prompt, [message, *_after(message)], scope)
        except RequestError:  # the chat has filled the context, or the template refuses it
            return None
        # The token before the text may merge with its start.
        end = max(self._find(_NEXT, following.tokens) - 1, 0)
        return Prompt(following.tokens[:end], following.images)

    def _keeps(self, chat: Chat, has_calls: bool, has_reasoning: bool, scope: str) -> bool:
        """Whether the template keeps such a reply as it was generated, judged by a tiny chat.

        Most turns of an agent are kept, and this saves rendering each of them twice.
        """
        tools = [custom_tool(_TOOL, "")] if has_calls or chat.tools else []
        reply: Json = {"role": "assistant", "content": "Yes"}
        if has_reasoning:
            reply["reasoning_content"] = _THOUGHT
        if has_calls:
            reply["tool_calls"] = [_past_call(Call(0, "", "look12345", _TOOL, is_custom=True), "")]

        def keeps() -> bool:
            tiny = replace(chat, messages=[_ASK], tools=tools, tool_choice=ToolChoice())
            first = self._encoder.encode(tiny, "", scope)
            second = self._encoder.extend(first, [reply, *_after(reply)], scope).tokens
            is_dropped = has_reasoning and self._find(_THOUGHT, second) < 0
            return second[: len(first.tokens)] == first.tokens and not is_dropped

        switches = chat.variables, chat.thinking, chat.effort, chat.keeps_reasoning
        return self._cache.for_account(scope).get((switches, tools, reply), keeps)

    def _find(self, text: str, tokens: list[int]) -> int:
        """The index of the token in which the last `text` begins, or -1."""
        wanted, tail = text.encode(), b""
        for index in checked(reversed(range(len(tokens)))):
            tail = self._encoder.tokenizer.piece(tokens[index]) + tail[: len(wanted)]
            if wanted in tail:
                return index
        return -1


def _strips_reasoning(chat: Chat, has_calls: bool) -> bool:
    """Whether the client has sent back replies of this kind, and none with its reasoning.

    Many clients send back the reasoning before a call, and not that before an answer.
    """
    replies = (message for message in checked(chat.messages) if message["role"] == "assistant")
    alike = [reply for reply in replies if bool(reply.get("tool_calls")) == has_calls]
    return bool(alike) and not any(map(_has_reasoning, checked(alike)))


def _has_reasoning(message: Json) -> bool:
    texts = (part for part in parts_of(message) if isinstance(part, str))
    is_reply = message["role"] == "assistant"
    return is_reply and bool(message.get("reasoning_content") or any(THINK_END in t for t in texts))


def _after(reply: Json) -> list[Json]:
    """The messages that follow a reply: its calls' results, or else a user's message."""
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "" if index else _NEXT}
        for index, call in enumerate(reply.get("tool_calls", ()))
    ]
    return results or [{"role": "user", "content": _NEXT}]


def _past_call(call: Call, arguments: str) -> Json:
    if call.is_custom:
        arguments = json.dumps({CUSTOM_INPUT: arguments}, ensure_ascii=False)
    return past_call(call.id or "", call.name or "", arguments)
