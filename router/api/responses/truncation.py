"""`truncation: "auto"`: a conversation that overflows the context loses its oldest turns."""

from dataclasses import replace

from router.api.http.types import Json
from router.errors import ContextOverflow
from router.fleet.fleet import Generation
from router.model import Model
from router.request import Chat, Request
from router.telemetry.record import Record

_FILLED = 0.9  # of the context, which leaves the rest to the reply
_IMAGE_CHARACTERS = 4000  # what an image is taken to weigh
_TRIES = 6


async def start_truncated(model: Model, request: Request, record: Record) -> Generation:
    """Leaves the chat that fitted in `request`."""
    whole = chat = request.prompt
    assert isinstance(whole, Chat) and isinstance(chat, Chat)
    tries = 0
    while True:
        try:
            return await model.start(request, record)
        except ContextOverflow as overflow:
            # Each try tokenizes the prompt, so poor estimates may not go on for long.
            tries += 1
            share = _FILLED * overflow.limit / overflow.tokens if tries < _TRIES else 0
            excess = _weight(whole.messages) - int(share * _weight(chat.messages))
            # In whole steps, so that the next turns are cut at the same place and stay cached.
            step = overflow.limit // 4 + 1
            shorter = _truncated(whole, (excess // step + 1) * step)
            if len(shorter.messages) == len(chat.messages):
                raise
            request.prompt = chat = shorter


def _truncated(chat: Chat, characters: int) -> Chat:
    """Drops that much from the start, or all that may go.

    System messages, the newest user message and the last round of calls stay. What goes is whole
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
            characters -= _weight([message])
            loaded += message.get("tools", ())
        else:
            kept.append(message)
    # The tools that a dropped search found can still be called.
    tools = Chat([{"content": "", "tools": loaded}], tools=chat.tools).callable_tools
    return replace(chat, messages=kept, tools=tools)


def _weight(messages: list[Json]) -> int:
    """About how many characters they put in the prompt."""
    total = 0
    for message in messages:
        content = message["content"]
        parts = [content] if isinstance(content, str) else content
        total += sum(len(part) if isinstance(part, str) else _IMAGE_CHARACTERS for part in parts)
        total += sum(len(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
        total += len(message["role"]) + len(message.get("reasoning_content", ""))
    return total
