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
    Prefetch,
    Refused,
    Started,
    Submit,
    Tokens,
)
from router.chat.replies.reader import Reader
from router.errors import Problem, RequestError
from router.request import Delta, FinishReason, Usage

Outcome: TypeAlias = Literal["completed", "aborted", "failed"]


@dataclass
class _Choice:
    reader: Reader
    min_tokens: int
    tokens: list[int] = field(default_factory=list)  # the authority on what was generated
    finish: FinishReason | None = None
    # Each waits until its token's text is all sent, or it would give a stop string away.
    logprobs: deque[tuple[int, int, Logprobs]] = field(default_factory=deque)

    def take(self, token: int, found: Logprobs | None, finish: Finish | None, delta: Delta) -> None:
        reader, content = self.reader, self.reader.content
        self.tokens.append(token)
        content.may_stop = len(self.tokens) > self.min_tokens
        if finish != "stop" or content.includes_stop:
            reader.push(token, delta, is_stop=finish == "stop")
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


@dataclass
class _Attempt:
    name: str = ""
    decode: str = ""
    prefill: str | None = None
    helpers: list[tuple[str, str]] = field(default_factory=list)  # workers, and their requests
    expected: int = 0  # the tokens that its plan was to skip
    prefill_cached: int = 0
    decode_cached: int = 0
    started: Started | None = None

    @property
    def cached(self) -> int:
        if not (started := self.started):
            return max(self.prefill_cached, self.decode_cached)
        # Blocks that the prefill worker had to compute were moved, not skipped.
        skipped = self.prefill_cached if self.prefill else started.fetched_tokens
        return max(started.cached_tokens, min(started.fetched_tokens, skipped))


class TokenLog:
    """The log of a request's tokens, and the attempt that is adding to it, if one is."""

    def __init__(
        self,
        submit: Submit,
        readers: list[Reader],
        *,
        lists_tokens: bool = False,
        may_cut_format: bool = False,
    ) -> None:
        self.submit = submit  # as the client asked; each attempt's order is made from it
        min_tokens = submit.restrictions.min_tokens if submit.restrictions else 0
        self._choices = [_Choice(reader, min_tokens) for reader in readers]
        self._lists_tokens, self._may_cut_format = lists_tokens, may_cut_format
        self._unfinished = len(readers)
        self._attempt, self._attempts = _Attempt(), 0
        self._first_cached: int | None = None  # later attempts find what the first one computed
        self._deltas: dict[int, Delta] = {}
        self.accepted = self.is_placed = False
        self.error: RequestError | None = None
        self.commands: list[tuple[str, Submit | Prefetch | Abort]] = []  # the caller empties it

    @property
    def decode(self) -> str:
        return self._attempt.decode

    @property
    def prefill(self) -> str | None:
        return self._attempt.prefill

    @property
    def ended(self) -> bool:
        return self._unfinished == 0

    @property
    def generated(self) -> int:
        return sum(len(choice.tokens) for choice in self._choices)

    @property
    def finishes(self) -> list[FinishReason]:
        return [choice.finish for choice in self._choices if choice.finish]

    @property
    def outputs(self) -> dict[int, list[int]]:
        """What resuming it takes: the tokens of each unfinished choice, the longest first."""
        own = ((index, c.tokens) for index, c in enumerate(self._choices) if not c.finish)
        return dict(sorted(own, key=lambda entry: -len(entry[1]))) if self.accepted else {}

    @property
    def next_name(self) -> str:
        """For workers. Nothing that is left of an earlier attempt can be taken for a new one's."""
        return f"{self.submit.request}.{self._attempts}" if self._attempts else self.submit.request

    @property
    def usage(self) -> Usage:
        has_begun = self._attempt.started or self._first_cached is not None
        return self.billed if has_begun else replace(self.billed, cached_tokens=0)

    @property
    def billed(self) -> Usage:
        """One that ends before it has started pays for its prompt, less what was found cached."""
        cached = self._attempt.cached if self._first_cached is None else self._first_cached
        reasoned = sum(choice.reader.reasoning_tokens for choice in self._choices)
        return Usage(len(self.submit.tokens), cached, self.generated, reasoned)

    @property
    def outcome(self) -> Outcome:
        if self.error:
            return "failed"
        return "completed" if all(choice.finish for choice in self._choices) else "aborted"

    def take_deltas(self) -> list[Delta]:
        """At most one for each choice, however long the reader has been away."""
        deltas, self._deltas = self._deltas, {}
        return list(deltas.values())

    def begin(
        self, orders: list[tuple[str, Submit | Prefetch]], prefill: str | None, expected: int
    ) -> None:
        """Starts an attempt. Its last order is the decode worker's, and the others help."""
        self.leave()
        helpers = [(worker, order.request) for worker, order in orders[:-1]]
        self._attempt = _Attempt(self.next_name, orders[-1][0], prefill, helpers, expected)
        self._attempts, self.is_placed = self._attempts + 1, True
        self.commands += orders

    def receive(self, worker: str, notice: Notice) -> int:
        """Returns how many tokens it has added to the log."""
        attempt = self._attempt
        if notice.request != attempt.name or not self.is_placed:
            return 0
        if worker == attempt.prefill:
            if isinstance(notice, Accepted):
                attempt.prefill_cached = notice.cached_tokens
            elif isinstance(notice, Started):
                attempt.prefill_cached = max(notice.cached_tokens, notice.fetched_tokens)
        elif isinstance(notice, Tokens):
            return self._take(notice)
        elif isinstance(notice, Accepted):
            self.accepted, attempt.decode_cached = True, notice.cached_tokens
        elif isinstance(notice, Started):
            attempt.started = notice
            self._release_helpers()
        elif isinstance(notice, Refused):
            self._withdraw()
        elif isinstance(notice, Failed):
            self.end(_failure(notice))
        return 0

    def leave(self) -> None:
        """Gives up the attempt, and keeps its tokens."""
        if self.is_placed and self._first_cached is None:
            attempt = self._attempt
            self._first_cached = attempt.cached if attempt.started else attempt.expected
        self._withdraw()

    def end(self, error: RequestError | None = None) -> None:
        """Fails it, or without an error aborts it. One that has ended stays as it is."""
        if not self.ended:
            self._unfinished, self.error = 0, error
            self._withdraw()

    def _withdraw(self) -> None:
        if self.is_placed:
            self.is_placed = False
            self.commands.append((self.decode, Abort(self._attempt.name)))
        self._release_helpers()

    def _release_helpers(self) -> None:
        self.commands += [(worker, Abort(request)) for worker, request in self._attempt.helpers]
        self._attempt.helpers = []

    def _take(self, notice: Tokens) -> int:
        choice = self._choices[notice.choice]
        if choice.finish or notice.position != len(choice.tokens):
            return 0
        delta = self._deltas.setdefault(notice.choice, Delta(notice.choice))
        for index, token in enumerate(notice.tokens):
            finish = notice.finish if index == len(notice.tokens) - 1 else None
            choice.take(token, notice.logprobs[index] if notice.logprobs else None, finish, delta)
            if cause := self._violation(choice):
                choice.finish = delta.finish = delta.stop = None
                self.end(RequestError(Problem.INVALID, f"The model's reply is invalid: {cause}."))
                break
            if choice.finish:
                self._unfinished -= 1
                self.is_placed = not self.ended
                if not notice.finish:
                    self.commands.append((self.decode, Abort(notice.request, notice.choice)))
                break
        if self._lists_tokens:
            delta.tokens += choice.tokens[notice.position :]
            if not notice.position:
                delta.prompt = self.submit.tokens
        return len(choice.tokens) - notice.position

    def _violation(self, choice: _Choice) -> str | None:
        """A call is checked as soon as it ends, since a client may run it before the reply does."""
        reader = choice.reader
        if choice.finish in (None, "length") or (reader.content.stopped and self._may_cut_format):
            return reader.invalid_call
        return reader.violation()


def request_of(attempt: str) -> str:
    return attempt.partition(".")[0]


def _failure(notice: Failed) -> RequestError:
    if notice.cause == "image":
        return RequestError(Problem.FAILED, f"An image could not be encoded: {notice.detail}.")
    message = f"The reply could not be held to its format or tools: {notice.detail}."
    return RequestError(Problem.INVALID, message)
