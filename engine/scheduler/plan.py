"""What passes between the scheduler and the model runner: plain data, with no tensors."""

from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.messages import DraftSource, Image, Logprobs, Sampling, Tenant
from engine.scheduler.restrictions import RestrictionState

PENDING_TOKEN = 2**31 - 2  # stands for a token that is still being sampled


class GrammarError(Exception):
    """The grammar allows no next token."""


class Lookahead(NamedTuple):
    """What a drafter needs to know from the grammar."""

    forced: list[int]  # the tokens that must follow the output
    num_allowed: int  # how many of the drafter's guessed tokens may follow it


class GrammarMatcher(Protocol):
    """One sequence's grammar. Masks are made elsewhere, so no call waits or costs much.

    A mask has one bit for each token that may come next, or raises `GrammarError`.
    """

    def start(self) -> None:
        """Called whenever the sequence is admitted."""

    def close(self) -> None: ...

    def extend(self, tokens: Sequence[int]) -> None:
        """Appends to the output."""

    @property
    def is_slow(self) -> bool:
        """Whether its masks are expensive, or may prove so."""

    def is_ready(self, *, has_pending_token: bool) -> bool:
        """Whether a step can expect the next mask in time. If not, the mask is made first."""

    def mark_late(self) -> None:
        """A step has ended without the next mask."""

    def mask(self) -> Future[bytes]:
        """The mask after the output."""

    def mask_after(self, tokens: Sequence[int]) -> Future[bytes]:
        """The mask after the output and `tokens`. The model runner's thread may call it too."""

    def look_ahead(self, guess: list[int]) -> None: ...

    @property
    def lookahead(self) -> Lookahead | None:
        """The answer to `look_ahead`, if it has come and the output has not grown since."""


@dataclass(slots=True)
class SampleRequest:
    """Everything that one sampled token depends on, besides the logits."""

    sampling: Sampling
    choice: int
    position: int
    prompt_length: int
    history: "array[int] | None"  # the prompt's distinct tokens and the output, for penalties
    matcher: GrammarMatcher | None = None
    mask: Future[bytes] | None = None  # the matcher's, once the token before this one is known
    restrictions: RestrictionState | None = None
    dense_bias: NDArray[np.float32] | None = None  # by token id, in place of a long `logit_bias`
    ahead: tuple[int, ...] = ()  # the tokens between the scheduler's output and this sample

    @property
    def has_mask(self) -> bool:
        """Whether its grammar's mask is there, if it needs one."""
        return not self.matcher or bool(
            self.mask and self.mask.done() and not self.mask.exception()
        )

    def extend(self, tokens: Sequence[int]) -> None:
        """Adds tokens that were not known when it was planned. Its grammar must allow them."""
        self.ahead += tuple(tokens)
        if self.history is not None:
            self.history = self.history + array("i", tokens)
        if self.matcher:
            self.mask = self.matcher.mask_after(self.ahead)
        if self.restrictions:
            self.restrictions = self.restrictions.after(tokens)


@dataclass(slots=True)
class DraftRequest:
    """The draft tokens that a decode should run."""

    source: DraftSource
    count: int  # the model runner may lower it
    guess: list[int] = field(default_factory=list)  # what the context expects after the output


@dataclass(slots=True)
class ImageSlot:
    """An image that a sequence is about to reach. The image encoder sets `embeddings`."""

    request: str
    image: Image
    first: int  # the first of the image's tokens that is not cached
    tenant: Tenant = (b"", False)
    embeddings: Any = None
    is_wanted: bool = True
    is_abandoned: bool = False  # its sequence has ended, where a preempted one would need it again


class Scoring(NamedTuple):
    """The prompt tokens whose log-probabilities a span yields."""

    start: int  # the position whose logits score the first of them, which follows it
    tokens: "array[int]"
    alternatives: int


@dataclass(slots=True)
class Span:
    """Consecutive tokens of one sequence that a step computes: a prefill chunk or a decode."""

    tokens: "array[int]"
    start: int
    block_table: "array[int]"
    sample: SampleRequest | None  # None if nothing is sampled after this span
    images: Sequence[ImageSlot] = ()  # the images that overlap these tokens
    awaited: "Span | None" = None  # the span in flight whose last token `PENDING_TOKEN` stands for
    draft_samples: Sequence[SampleRequest] = ()  # one after each draft token; those end `tokens`
    num_cached: int = 0  # tokens from `start` on whose KV is in the pool, and must not be written
    draft: DraftRequest | None = None
    scoring: Scoring | None = None
    # For window and recurrent layers; see `Batch`. Slot 0 stands for none.
    slot: int = 0
    settled: int = -1  # -1 for the position of its last token
    restores: int = 0  # the checkpoint to copy to `slot` before the step
    saves: int = 0  # where to copy `slot` after the step
    # The rest is for the draft model.
    sequence: int = 0  # the same in all of a sequence's spans
    is_first: bool = False  # since its sequence was admitted
    next_token: int | None = None  # if a known token follows the span
    may_draft: bool = False  # the sequence's next span is likely to want the draft model's tokens

    @property
    def num_drafts(self) -> int:
        """Includes those that are not in `tokens` yet."""
        return self.draft.count if self.draft else 0

    @property
    def num_samples(self) -> int:
        return 1 + self.num_drafts if self.sample else 0

    @property
    def is_decode(self) -> bool:
        return len(self.tokens) == 1 + len(self.draft_samples)

    @property
    def samples(self) -> Sequence[SampleRequest]:
        return (self.sample, *self.draft_samples) if self.sample else ()

    def unwritten(self, start: int, count: int) -> int:
        """How many of the `count` tokens from position `start` are in cached blocks."""
        return min(max(self.start + self.num_cached - start, 0), count)

    def resolve(self, tokens: Sequence[int]) -> None:
        """Takes what the awaited span has yielded. It was planned as if that were one token."""
        assert self.sample
        self.awaited = None  # or each span would keep all of its sequence's earlier ones alive
        self.tokens[0] = tokens[-1] if tokens else 0  # without a token, the scheduler voids it
        if tokens:
            self.start += len(tokens) - 1
            self.sample.position += len(tokens) - 1
            self.sample.extend(tokens)
            self.add_guessed_drafts(tokens)
        else:
            self.draft = None

    def add_guessed_drafts(self, yielded: Sequence[int] = ()) -> None:
        """The context's guess holds only if it began with what a step has `yielded` since."""
        if (draft := self.draft) and draft.source != "model":
            if draft.guess[: len(yielded)] == list(yielded):
                for token in draft.guess[len(yielded) :][: draft.count]:
                    self.add_draft(token)
            draft.count = len(self.draft_samples)

    def add_draft(self, token: int) -> None:
        before = self.samples[-1]
        sample = replace(before, position=before.position + 1)
        sample.extend([token])
        self.tokens.append(token)
        self.draft_samples = [*self.draft_samples, sample]


@dataclass(slots=True)
class Sampled:
    """The tokens that a span yields. A sample yields none if its grammar's mask came too late."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    failure: str | None = None
    scores: bytes = b""  # for the span's `scoring`, as in `Scores`


class StepOutput(NamedTuple):
    spans: list[Span]
    results: list[Sampled]  # one for each span
    seconds: float | None  # None if the step was not timed
    launch_seconds: float = 0  # with overlap, the host's time to launch the forward pass
