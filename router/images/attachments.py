"""Decides whether content that the model cannot read is refused, or replaced by a note.

An agent resends its whole history with every request and cannot edit it, so refusing an old
attachment would end its session. Only new attachments are refused.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from router.errors import RequestError, UnreadableContent, invalid
from router.request import Chat, ImagePart, UnreadablePart
from router.thread_pool.checkpoints import checked

# An API adapter sets this key on a user message that it merged from several turns, or split from
# tool results. Its value is the number of leading parts that are history and not new input.
EARLIER_PARTS = "earlier_parts"

_TOO_MANY_IMAGES = "the conversation has more images than the model can take"


class Attachments:
    """The parts of one chat that are not text.

    A note never quotes a field or a library's error, so it is the same in every later request and
    the prompt stays cached.
    """

    def __init__(self, chat: Chat) -> None:
        self._chat = chat
        self._new = {id(part) for part in _new_parts(chat)}
        self._notes: dict[int, str] = {}
        self._lists = [m["content"] for m in chat.messages if isinstance(m["content"], list)]
        for part in checked(part for parts in self._lists for part in parts):
            if isinstance(part, UnreadablePart):
                error = invalid(part.field, f"it is {part.what}, which this model cannot read")
                self.leave_out(part, "this model cannot read it", error)

    def leave_out(self, part: ImagePart | UnreadablePart, why: str, error: RequestError) -> None:
        """Replaces an old part with a note. For a new part, refuses the request with `error`."""
        if id(part) in self._new:
            raise UnreadableContent(_what(part), error)
        self._note(part, why)

    def images_by_message(self) -> list[list[ImagePart]]:
        """The images that have not been left out, grouped by message."""
        kept = (
            [p for p in parts if isinstance(p, ImagePart) and id(p) not in self._notes]
            for parts in self._lists
        )
        return list(filter(None, kept))

    def images(self) -> list[ImagePart]:
        return [image for images in self.images_by_message() for image in images]

    def limit(self, most: int, size: Callable[[ImagePart], int], complaint: str) -> None:
        """Leaves out the oldest images until the sizes of the rest add up to at most `most`.

        Dropping an image invalidates the prefix cache, so half of the allowance is freed at once,
        and the next turns hit the cache again.
        """
        kept: deque[ImagePart] = deque()
        total = 0
        for images in self.images_by_message():
            fitting, in_message = [], 0
            for image in checked(images):
                if in_message + size(image) > most:
                    self.leave_out(image, _TOO_MANY_IMAGES, invalid(image.field, complaint))
                else:
                    fitting.append(image)
                    in_message += size(image)
            total += in_message
            if total > most:
                while kept and total > most // 2:
                    total -= size(kept[0])
                    self._note(kept.popleft(), _TOO_MANY_IMAGES)
            kept += fitting

    def readable_chat(self) -> Chat:
        """A copy of the chat in which each part that was left out is replaced by its note."""
        return replace(self._chat, messages=list(map(self._readable, checked(self._chat.messages))))

    def _readable(self, message: dict[str, Any]) -> dict[str, Any]:
        if isinstance(message["content"], str):
            return message
        content = [self._notes.get(id(part), part) for part in message["content"]]
        return {k: v for k, v in message.items() if k != EARLIER_PARTS} | {"content": content}

    def _note(self, part: ImagePart | UnreadablePart, why: str) -> None:
        what = _what(part)
        self._notes[id(part)] = f"[{what[:1].upper()}{what[1:]} was left out here: {why}.]\n"


def _what(part: ImagePart | UnreadablePart) -> str:
    return part.what if isinstance(part, UnreadablePart) else "an image"


def _new_parts(chat: Chat) -> Iterator[str | ImagePart | UnreadablePart]:
    """The parts of the system prompt, and of the last user message if nothing has answered it."""
    messages = chat.messages[:-1] if chat.continues else chat.messages
    for message in messages:
        if message["role"] != "system":
            break
        if isinstance(message["content"], list):
            yield from message["content"]
    last = next((m for m in reversed(messages) if m["role"] != "system"), None)
    if last and last["role"] == "user" and isinstance(last["content"], list):
        yield from last["content"][last.get(EARLIER_PARTS, 0) :]
