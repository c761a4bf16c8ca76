"""The loop that the parsers of replies share."""

from collections.abc import Callable

from router.chat.replies.events import Event


class StateMachine:
    """Each state consumes from `_buffer`, adds to `_events`, and returns False to await input."""

    _state: Callable[[], bool]

    def __init__(self) -> None:
        self._buffer = b""
        self._events: list[Event] = []

    def push(self, piece: bytes) -> list[Event]:
        self._buffer += piece
        while self._state():
            pass
        events, self._events = self._events, []
        return events
