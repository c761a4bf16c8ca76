"""What passes between the scheduler and the runner: plain data, with no tensors."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from baton.messages import Image, Logprobs, Sampling, Submit
from engine.scheduler.restrictions import Progress

AWAITED = 2**31 - 2  # stands for a token that the step before is still drawing


class GrammarError(Exception):
    """A grammar has no way on."""


class GrammarMatcher(Protocol):
    @property
    def is_ready(self) -> bool: ...

    def mask(self, output: Sequence[int]) -> bytes:
        """A bit for each token that may follow `output`. Raises `GrammarError`."""

    def forced(self, output: Sequence[int]) -> list[int]:
        """The tokens that must follow `output`."""

    def allows(self, output: Sequence[int], tokens: list[int]) -> int:
        """How many of `tokens` may follow `output`."""


class Stream(Protocol):
    """What a drafter sees of a sequence. The object stays the same for all its life."""

    submit: Submit
    tokens: "array[int]"  # the prompt's, then the output's
    matcher: GrammarMatcher | None

    @property
    def output(self) -> "array[int]": ...


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # for each, that it and all before it are right; above 0


class Drafter(Protocol):
    """It is asked once a step for the whole batch, so that a draft model could run them together.

    It learns what was accepted from the streams' tokens, and no guess can change the output.
    """

    def guess(self, streams: Sequence[Stream], most: int) -> list[Draft]:
        """Up to `most` next tokens for each."""

    def ended(self, stream: Stream) -> None: ...


@dataclass(slots=True)
class SampleRequest:
    """All that the next token depends on, beside the logits."""

    sampling: Sampling
    choice: int
    position: int
    prompt_length: int
    history: "array[int] | None"  # the prompt's distinct tokens and the output, for penalties
    matcher: GrammarMatcher | None = None
    output: "array[int] | None" = None  # where a guide needs it
    progress: Progress | None = None  # where the request has restrictions

    def follow(self, token: int) -> None:
        """Adds the token that was still awaited when this was planned."""
        for tokens in (self.history, self.output):
            if tokens is not None:
                tokens.append(token)
        if self.progress:
            self.progress = self.progress.after([token])


@dataclass(slots=True)
class ImageSlot:
    """An image that a sequence is about to reach. The worker puts in its rows, from `first` on."""

    request: str
    image: Image
    first: int
    rows: Any = None
    is_wanted: bool = True


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence, to be computed in this step."""

    tokens: "array[int]"
    start: int
    table: "array[int]"
    pick: SampleRequest | None  # None if no token is to follow yet
    images: Sequence[ImageSlot] = ()  # those that reach into these tokens
    after: SampleRequest | None = None  # the one whose token it awaits, if any
    checks: Sequence[
        SampleRequest
    ] = ()  # the last of `tokens` may be guesses, with one of these after each

    @property
    def picks(self) -> Sequence[SampleRequest]:
        """One for each of the last tokens."""
        return (self.pick, *self.checks) if self.pick else ()


@dataclass(slots=True)
class Sampled:
    """The tokens that a span yields: none, one or more."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    failure: str | None = None


class Policy(Protocol):
    """How a worker spends its steps. It is all that tells prefill from decode."""

    max_running: int
    max_queued: int
    step_tokens: int  # the most that `share` hands out
    generates: bool  # or else it only fills the cache

    @property
    def short_tail(self) -> int:
        """Prompt tokens that fit in one step beside running streams."""

    def drafter(self) -> Drafter | None:
        """A new one, for one worker."""

    def pace(self, backlog: int) -> float:
        """The least time from one step to the next, counted in the worker's shortest steps.

        `backlog` is how many requests wait for another worker that shares this machine's cores.
        """

    def share(self, pending: list[int]) -> list[int]:
        """Takes each running sequence's uncomputed tokens, oldest first; says how many to run."""
