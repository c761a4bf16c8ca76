"""`truncation: "auto"`: a conversation that overflows the context loses its oldest turns."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from router.api.http.types import Json
from router.api.responses.bodies import ResponsesBody
from router.errors import ContextOverflow
from router.model import Model
from router.request import Chat, Request
from router.thread_pool import checked

_Result = TypeVar("_Result")

_FILLED = 0.9  # the share of the context that the prompt may fill; the rest is for the reply
_IMAGE_CHARACTERS = 4000  # an image counts as this many characters
_TRIES = 6


async def fitted(
    model: Model, body: ResponsesBody, request: Request, start: Callable[[], Awaitable[_Result]]
) -> _Result:
    """Calls `start` until the chat fits, and leaves the truncated chat in `request.prompt`."""
    whole = chat = request.prompt
    assert isinstance(whole, Chat) and isinstance(chat, Chat)
    tries = 0
    while True:
        try:
            return await start()
        except ContextOverflow as overflow:
            if body.truncation != "auto":
                raise
            # Each try tokenizes the prompt, so the last one drops all that it can.
            tries += 1
            share = _FILLED * overflow.limit / overflow.tokens if tries < _TRIES else 0
            cut = partial(_shortened, whole, chat, share, overflow.limit)
            account, threads = request.caller.account, model.thread_pools.interactive
            shorter = await threads.run(cut, account, request.size)
            if len(shorter.messages) == len(chat.messages):
                raise
            request.prompt = chat = shorter


def _shortened(whole: Chat, tried: Chat, share: float, limit: int) -> Chat:
    """Cuts `whole` to a share of the length that was tried."""
    excess = _characters(whole.messages) - int(share * _characters(tried.messages))
    # Cutting in whole steps makes later turns cut at the same place, so they stay cached.
    step = limit // 4 + 1
    return _truncated(whole, (excess // step + 1) * step)


def _truncated(chat: Chat, characters: int) -> Chat:
    """Drops at least `characters` from the start of the chat, or as much as it can.

    System messages, the newest user message and the last round of tool calls stay. It drops whole
    exchanges and then whole rounds, so no result loses its call and a user still speaks first.
    """
    roles = [message["role"] for message in chat.messages]
    last = {role: index for index, role in enumerate(roles)}
    question = last.get("user", -1)
    end = max(question, last.get("assistant", 0))
    kept, loaded = [], []
    is_dropping = True
    for index, (role, message) in enumerate(zip(roles, chat.messages, strict=True)):
        can_begin = role == "user" or (role == "assistant" and index > question)
        is_dropping &= index < end and not (can_begin and characters <= 0)
        if is_dropping and role != "system" and index != question:
            characters -= _characters([message])
            loaded += message.get("tools", ())
        else:
            kept.append(message)
    # The tools that a dropped search found can still be called.
    tools = Chat([{"content": "", "tools": loaded}], tools=chat.tools).callable_tools
    return replace(chat, messages=kept, tools=tools)


def _characters(messages: list[Json]) -> int:
    """Estimates how many characters the messages add to the prompt."""
    total = 0
    for message in checked(messages):
        content = message["content"]
        parts = [content] if isinstance(content, str) else content
        total += sum(len(part) if isinstance(part, str) else _IMAGE_CHARACTERS for part in parts)
        total += sum(len(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
        total += len(message["role"]) + len(message.get("reasoning_content", ""))
    return total
