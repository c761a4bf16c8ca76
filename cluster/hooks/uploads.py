"""Ends an upload that a router has already refused. This file reaches into uvicorn's internals."""

import weakref
from typing import Any

LINGER_SECONDS = 30  # many clients read no reply until they have sent their whole body


def end_refused_uploads() -> None:
    """After an early reply, uvicorn would discard the rest of the body for as long as it took."""
    from uvicorn.protocols.http.auto import AutoHTTPProtocol

    protocol: Any = AutoHTTPProtocol
    on_response_complete = protocol.on_response_complete

    def linger(self: Any) -> None:
        if self.cycle.more_body:
            self.cycle.body = bytearray()  # what was read ahead, which nothing will ask for now
            self.loop.call_later(LINGER_SECONDS, _close, weakref.ref(self), weakref.ref(self.cycle))
        on_response_complete(self)

    protocol.on_response_complete = linger


def _close(connection: weakref.ref, request: weakref.ref) -> None:
    """Leaves a connection that has gone on to another request."""
    if (protocol := connection()) and protocol.cycle is request():
        protocol.transport.close()
