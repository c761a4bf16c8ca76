"""The telemetry record of one API call."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from router.dispatch.request_state import RequestState
from router.dispatch.timeline import AttemptTimes
from router.errors import Problem, RequestError
from router.request import Allowance, Caller, Usage

Operation: TypeAlias = Literal["chat", "text_completion"]

_LONGEST_ID = 200


@dataclass(kw_only=True)
class Record:
    """Collects what telemetry reports about one API call, even if it is refused unparsed."""

    protocol: Literal["http", "grpc", "batch", "background"]
    headers: Mapping[str, str] = field(default_factory=dict)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)  # also of its reply and usage entry
    arrived: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    method: str | None = None
    route: str | None = None  # the route's pattern, which contains no client data
    status: int | None = None
    operation: Operation | None = None  # None unless it asks for a reply to be generated
    caller: Caller | None = None
    model: str = ""
    state: RequestState | None = None  # once the request has reached the dispatcher
    error: RequestError | None = None
    allowances: Mapping[str, Allowance] = field(default_factory=dict)  # once it is admitted or not

    @property
    def request_id(self) -> str:
        """Over HTTP, Serve adds an `x-request-id` unless the client sent one, and echoes it."""
        given = self.headers.get("x-request-id") if self.protocol != "grpc" else None
        return given[:_LONGEST_ID] if given else self.id

    @property
    def is_accepted(self) -> bool:
        return self.state is not None and self.state.accepted

    @property
    def problem(self) -> Problem | None:
        """Only an error's kind is reported, since its message may quote the request."""
        error = self.error or (self.state.log.error if self.state else None)
        return error.problem if error else None

    def drop_tracebacks(self) -> None:
        """They hold the request, in a cycle that only a rare full garbage collection would free."""
        for error in filter(None, (self.error, self.state.log.error if self.state else None)):
            error.__traceback__ = error.__context__ = error.__cause__ = None

    @property
    def outcome(self) -> str:
        if problem := self.problem:
            return "failed" if self.is_accepted or problem is Problem.FAILED else "refused"
        if self.state:
            return self.state.log.outcome
        return "aborted" if self.operation else "completed"

    @property
    def usage(self) -> Usage | None:
        return self.state.billed if self.state and self.is_accepted else None

    @property
    def attempts(self) -> list[AttemptTimes]:
        return self.state.timeline.attempts if self.state else []

    @property
    def ttft(self) -> float | None:
        return self.state.timeline.ttft if self.state else None
