"""One request's life in the router. Pure: workers' notices in, deltas and commands out."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from baton.messages import (
    Abort,
    Accepted,
    Failed,
    Finish,
    Logprobs,
    Notice,
    Refused,
    Started,
    Submit,
    Tokens,
)
from router.chat.replies.reader import Reader
from router.errors import Problem, RequestError, WorkerLost
from router.request import Delta, FinishReason, Usage

Outcome: TypeAlias = Literal["completed", "aborted", "failed"]


@dataclass
class _Choice:
    reader: Reader
    tokens: list[int] = field(default_factory=list)  # the authority on what was generated
    finish: FinishReason | None = None
    # Each waits until its token's text is all sent, or it would give a stop string away.
    logprobs: deque[tuple[int, int, Logprobs]] = field(default_factory=deque)

    def take(self, token: int, found: Logprobs | None, finish: Finish | None, delta: Delta) -> None:
        reader, content = self.reader, self.reader.content
        self.tokens.append(token)
        if finish != "stop":
            reader.push(token, delta)
            if found:
                self.logprobs.append((content.reach, token, found))
        if finish:
            reader.end(delta)
        while self.logprobs and self.logprobs[0][0] <= content.sent:
            delta.logprobs.append(self.logprobs.popleft()[1:])
        if content.stopped:
            self.finish = "stop"
        else:
            self.finish = "tool_calls" if finish == "stop" and reader.has_called else finish
        delta.finish, delta.stop = self.finish, content.stopped


class Lifecycle:
    """One attempt to serve a request. Its last order is the decode worker's; the others help."""

    def __init__(
        self, orders: list[tuple[str, Submit]], prefill: str | None, readers: list[Reader]
    ) -> None:
        self.decode, self.submit = orders[-1]
        self.prefill = prefill
        self._helpers = [(worker, order.request) for worker, order in orders[:-1]]
        self._choices = [_Choice(reader) for reader in readers]
        self._unfinished = len(readers)
        self._prefill_cached = self._decode_cached = 0
        self._started: Started | None = None
        self._deltas: dict[int, Delta] = {}
        self.accepted = self.refused = False
        self.error: RequestError | None = None
        self.commands: list[tuple[str, Submit | Abort]] = [*orders]  # the caller empties it

    @property
    def ended(self) -> bool:
        return self._unfinished == 0

    @property
    def usage(self) -> Usage:
        cached = 0
        if started := self._started:
            # Blocks that the prefill worker had to compute were moved, not skipped.
            skipped = self._prefill_cached if self.prefill else started.fetched_tokens
            cached = max(started.cached_tokens, min(started.fetched_tokens, skipped))
        generated = sum(len(choice.tokens) for choice in self._choices)
        reasoned = sum(choice.reader.reasoning_tokens for choice in self._choices)
        return Usage(len(self.submit.tokens), cached, generated, reasoned)

    @property
    def billed(self) -> Usage:
        """One that ends before it has started pays for its prompt, less what was found cached."""
        found = max(self._prefill_cached, self._decode_cached)
        return self.usage if self._started else replace(self.usage, cached_tokens=found)

    @property
    def outcome(self) -> Outcome:
        if self.error:
            return "failed"
        return "completed" if all(choice.finish for choice in self._choices) else "aborted"

    def take_deltas(self) -> list[Delta]:
        """At most one for each choice, however long the reader has been away."""
        deltas, self._deltas = self._deltas, {}
        return list(deltas.values())

    def receive(self, worker: str, notice: Notice) -> None:
        if notice.attempt != self.submit.attempt or self.ended:
            return
        if worker == self.prefill:
            if isinstance(notice, Accepted):
                self._prefill_cached = notice.cached_tokens
            elif isinstance(notice, Started):
                self._prefill_cached = max(notice.cached_tokens, notice.fetched_tokens)
        elif isinstance(notice, Tokens):
            self._take(notice)
        elif isinstance(notice, Accepted):
            self.accepted, self._decode_cached = True, notice.cached_tokens
        elif isinstance(notice, Started):
            self._started = notice
            self._release_helpers()
        elif isinstance(notice, Refused):
            self.refused = True
            self.abort()
        elif isinstance(notice, Failed):
            self.error = _failure(notice)
            self.abort()

    def worker_lost(self, worker: str) -> None:
        """Without its prefill worker, the decode worker carries on by itself."""
        if worker == self.decode and not self.ended:
            self.error = WorkerLost(worker)
            self.abort()

    def abort(self) -> None:
        if not self.ended:
            self._unfinished = 0
            self.commands.append((self.decode, Abort(self.submit.request)))
        self._release_helpers()

    def _release_helpers(self) -> None:
        self.commands += [(worker, Abort(request)) for worker, request in self._helpers]
        self._helpers = []

    def _take(self, notice: Tokens) -> None:
        choice = self._choices[notice.choice]
        if choice.finish or notice.position != len(choice.tokens):
            return
        delta = self._deltas.setdefault(notice.choice, Delta(notice.choice))
        for index, token in enumerate(notice.tokens):
            finish = notice.finish if index == len(notice.tokens) - 1 else None
            choice.take(token, notice.logprobs[index] if notice.logprobs else None, finish, delta)
            if choice.finish:
                self._unfinished -= 1
                if not notice.finish:
                    self.commands.append((self.decode, Abort(notice.request, notice.choice)))
                return


def _failure(notice: Failed) -> RequestError:
    if notice.cause == "image":
        return RequestError(Problem.FAILED, f"An image could not be encoded: {notice.detail}.")
    message = f"The reply could not be held to its format or tools: {notice.detail}."
    return RequestError(Problem.INVALID, message)
