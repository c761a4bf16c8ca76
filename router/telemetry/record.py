"""What is known of one request, from its arrival until it is logged, counted and traced."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from router.dispatch.request_state import RequestState
from router.dispatch.timeline import Leg
from router.errors import Problem, RequestError
from router.request import Caller, Usage

Operation: TypeAlias = Literal["chat", "text_completion"]

_LONGEST_ID = 200


@dataclass(kw_only=True)
class Record:
    """The transport makes it, and each part that learns something adds that."""

    protocol: Literal["http", "grpc", "batch"]
    headers: Mapping[str, str] = field(default_factory=dict)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # of its reply, bill and attempts
    arrived: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    method: str | None = None
    route: str | None = None  # its pattern, which holds nothing of the client's
    status: int | None = None
    operation: Operation | None = None  # None unless it asks for a reply to be generated
    caller: Caller | None = None
    model: str = ""
    ticket: RequestState | None = None
    error: RequestError | None = None

    @property
    def request_id(self) -> str:
        """Over HTTP, Serve makes one unless the client has, and puts it in the reply."""
        given = self.headers.get("x-request-id") if self.protocol == "http" else None
        return given[:_LONGEST_ID] if given else self.id

    @property
    def is_accepted(self) -> bool:
        return self.ticket is not None and self.ticket.lifecycle.accepted

    @property
    def problem(self) -> Problem | None:
        """Only its kind is ever told: an error's message may quote the request."""
        error = self.error or (self.ticket.lifecycle.error if self.ticket else None)
        return error.problem if error else None

    @property
    def outcome(self) -> str:
        if problem := self.problem:
            return "failed" if self.is_accepted or problem is Problem.FAILED else "refused"
        if self.ticket:
            return self.ticket.lifecycle.outcome
        return "aborted" if self.operation else "completed"

    @property
    def usage(self) -> Usage | None:
        return self.ticket.lifecycle.billed if self.ticket and self.is_accepted else None

    @property
    def legs(self) -> list[Leg]:
        return self.ticket.timeline.legs if self.ticket else []

    @property
    def ttft(self) -> float | None:
        return self.ticket.timeline.ttft if self.ticket else None
