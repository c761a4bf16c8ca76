"""The scheduler's state for one choice of one request.

As in vLLM, there are no prefill and decode phases: only known tokens, and how many are computed.
Loading and fetching just fill the prefix cache. The sequence then waits, and is admitted again.
"""

from array import array
from enum import Enum, auto
from typing import NamedTuple

from baton.blocks import BLOCK_TOKENS
from baton.hashing import block_hashes
from baton.messages import Finish, Image, Prefetch, Scores, Started, Submit
from baton.rates import Tier
from engine.scheduler.plan import (
    PENDING_TOKEN,
    GrammarMatcher,
    ImageSlot,
    SampleRequest,
    Scoring,
    Span,
)
from engine.scheduler.shared import SharedByChoices


class State(Enum):
    WAITING = auto()  # new or preempted, and without blocks
    LOADING = auto()  # its blocks are being copied from a tier
    FETCHING = auto()  # its blocks are being pulled from a peer
    RUNNING = auto()
    FINISHED = auto()


class DraftShift(NamedTuple):
    """How a draft model's KV lies to the target's, in tokens."""

    ahead: int = 0  # it is written this far past the computed tokens
    behind: int = 0  # a slot needs the target's state from this far before it


NO_SHIFT = DraftShift()


class BaseSequence:
    """Block hashes and the blocks allocated for them. That is all the state of a prefetch."""

    generates = False
    is_scoring = False  # some of its prompt's log-probabilities are still owed
    num_scored = 0
    draft_shift = NO_SHIFT
    matcher: GrammarMatcher | None = None

    def __init__(self, submit: Submit | Prefetch, index: int, arrival: int) -> None:
        self.submit, self.arrival = submit, arrival
        self.index = self.choice = index  # a resumed request's choices keep their old numbers
        self.is_background, self.tenant = submit.is_background, submit.tenant
        # A batch item's blocks are evicted first. A warm-up's are for an interactive request.
        is_warm_up = isinstance(submit, Submit) and submit.is_warm_up
        self.is_demoted = submit.is_background and not is_warm_up
        self.state = State.WAITING
        self.hashes = list(submit.hashes)
        self.block_table = array("i")
        self.num_computed_tokens = 0  # including those of steps in flight
        self.num_published_blocks = 0  # the leading blocks that are in the prefix cache
        self.epoch = 0  # grows when the blocks are freed, which voids the steps in flight
        # Only the first choice fetches. The others wait for it, and share its blocks.
        self.wants_fetch = submit.source is not None and index == 0
        self.has_tried_tiers = self.has_tried_checkpoint = self.has_started = False
        self.stops: list[int] = []  # where its next spans must end, for checkpoints
        self.forks: set[int] = set()  # the stops that other prompts are likely to need too
        self.is_promoted = bool(submit.sessions) and not self.is_demoted
        self.is_following = False  # it has waited for blocks that another sequence was computing
        # These three tell the router where the prefix came from.
        self.num_cached_before_fetch: int | None = None
        self.num_fetched_tokens = 0
        self.loaded: tuple[int, Tier] = 0, "device"

    @property
    def num_tokens(self) -> int:
        return len(self.hashes) * BLOCK_TOKENS

    @property
    def num_slots(self) -> int:
        """The tokens that its blocks must have room for, before it can run them all."""
        return self.num_tokens

    def decodes_within(self, tokens: int) -> bool:
        """Whether it is streaming, and has at most `tokens` to compute before its next token.

        KV that is being fetched is not counted, since it may arrive at any moment.
        """
        return False

    @property
    def num_reusable_blocks(self) -> int:
        """How many leading blocks may come from a cache. Scores need logits, which none holds."""
        return self.num_scored // BLOCK_TOKENS if self.is_scoring else len(self.hashes)

    @property
    def reusable_hashes(self) -> list[bytes]:
        return self.hashes[: self.num_reusable_blocks] if self.is_scoring else self.hashes

    def num_skipped_tokens(self, num_cached_blocks: int) -> int:
        """A cached token is run again if it is the last, whose logits are needed.

        So is the one before the first uncached token, if that one's draft KV needs its state.
        """
        cached = num_cached_blocks * BLOCK_TOKENS
        cached -= self.draft_shift.behind if 0 < cached < self.num_tokens else 0
        return min(cached, self.num_tokens - self.generates)

    def start(self, usable_blocks: int) -> Started | None:
        """Returns a notice if this is the request's first start."""
        self.state = State.RUNNING
        self.wants_fetch = self.has_tried_tiers = self.has_tried_checkpoint = False
        self.num_computed_tokens = self.num_skipped_tokens(usable_blocks)
        if self.index or self.has_started:
            return None
        self.has_started, hit, before = True, self.num_computed_tokens, self.num_cached_before_fetch
        cached = hit if before is None else min(before, hit)
        return Started(self.submit.request, cached, min(self.num_fetched_tokens, hit), *self.loaded)

    def reset(self) -> None:
        self.epoch += 1

    def abandon(self) -> None:
        """Ends the work that is done for it outside the steps. Call it before `reset`."""


class Sequence(BaseSequence):
    submit: Submit

    def __init__(
        self,
        submit: Submit,
        index: int,
        arrival: int,
        matcher: GrammarMatcher | None,
        shared: SharedByChoices | None = None,
        *,
        draft_shift: DraftShift = NO_SHIFT,
    ) -> None:
        super().__init__(submit, index, arrival)
        self.draft_shift = draft_shift
        self.matcher, self.generates = matcher, bool(submit.max_tokens)
        self._shared = shared = shared or SharedByChoices(submit)
        self.tokens, self._prompt_length = shared.tokens[:], submit.prompt_length
        if submit.prompt_logprobs is not None and not index:
            self.num_scored = submit.num_scored
            self.is_scoring = self.num_scored < self._prompt_length - 1
        if submit.outputs:
            self.choice = list(submit.outputs)[index]
            if index:  # the tokens end with the first choice's output, so replace that
                self.tokens[self._prompt_length :] = array("i", submit.outputs[self.choice])
                del self.hashes[self._prompt_length // BLOCK_TOKENS :]
                self._hash_new_blocks()
        if matcher:
            matcher.extend(self.output)
        restrictions = shared.restrictions
        self._restrictions = restrictions.start().after(self.output) if restrictions else None
        self.pending_spans: list[Span] = []  # those that sample, in overlapped steps in flight
        self._has_run = False  # since it was last admitted
        self.last_step = 0  # the number of the latest step that it was in
        self._image_slots: dict[int, ImageSlot] = {}  # by the image's first position

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    @property
    def is_streaming(self) -> bool:
        """Whether a client has had a token of it, or is about to, and waits for the next."""
        is_past_prompt = max(self.num_computed_tokens + 1, len(self.tokens)) > self._prompt_length
        return is_past_prompt and self.submit.max_tokens > 1 and not self.is_background

    def decodes_within(self, tokens: int) -> bool:
        return self.is_streaming and (self.num_pending <= tokens or self.state is State.FETCHING)

    @property
    def length(self) -> int:
        """Includes the token that is being sampled, unless that one is sure to be the last."""
        has_pending = bool(self.pending_spans) and self.num_generated + 1 < self.submit.max_tokens
        return len(self.tokens) + has_pending

    @property
    def num_slots(self) -> int:
        return self.length + self._spare_slots

    @property
    def _spare_slots(self) -> int:
        """Drafts in flight may all be accepted, and a draft model writes one token ahead."""
        drafts = self.pending_spans[0].num_drafts if self.pending_spans else 0
        return drafts + (self.draft_shift.ahead if self.generates else 0)

    @property
    def num_pending(self) -> int:
        return self.length - self.num_computed_tokens

    @property
    def num_runnable(self) -> int:
        """An image's tokens wait for the encoder, and the last token for a slow grammar."""
        room = len(self.block_table) * BLOCK_TOKENS - self._spare_slots
        end = min(self.length - self._awaits_mask(), room, *self.stops[:1])
        for image in self._images_ahead() if self.submit.images else ():
            if (slot := self._image_slots.get(image.start)) is None or slot.embeddings is None:
                return max(0, min(end, image.start) - self.num_computed_tokens)
        return max(0, end - self.num_computed_tokens)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def has_sampled(self) -> bool:
        """Whether it has any output, or a step in flight is sampling the first."""
        return bool(self.num_generated or self.pending_spans)

    @property
    def output(self) -> "array[int]":
        return self.tokens[self._prompt_length :]

    @property
    def awaits_image(self) -> bool:
        return any(slot.embeddings is None for slot in self._image_slots.values())

    def new_image_slots(self, reach: int, limit: int | None = None) -> list[ImageSlot]:
        """Covers the images within `reach` tokens. Encoding later ones would only take memory."""
        request, computed = self.submit.request, self.num_computed_tokens
        slots = [
            ImageSlot(request, image, max(0, computed - image.start), self.tenant)
            for image in self._images_ahead()
            if image.start < computed + reach and image.start not in self._image_slots
        ][:limit]
        self._image_slots |= {slot.image.start: slot for slot in slots}
        return slots

    def reset(self) -> None:
        super().reset()
        for slot in self._image_slots.values():
            slot.is_wanted = False
        self._image_slots, self.pending_spans, self._has_run = {}, [], False

    def abandon(self) -> None:
        if self.matcher:
            self.matcher.close()
        for slot in self._image_slots.values():
            slot.is_abandoned = True

    def retry_sample(self) -> None:
        """Its mask came too late. A step in flight, which needed the sampled token, is void too."""
        self.epoch, self.pending_spans = self.epoch + 1, []
        self.num_computed_tokens = len(self.tokens) - 1
        if self.matcher:
            self.matcher.mark_late()

    def advance(self, num_tokens: int) -> Span:
        """Schedules the next tokens, which count as computed from now on."""
        start = self.num_computed_tokens
        self.num_computed_tokens = end = start + num_tokens
        sample = self._sample_request() if self.generates and not self.num_pending else None
        awaited = self.pending_spans[0] if end > len(self.tokens) else None
        tokens = array("i", [PENDING_TOKEN]) if awaited else self.tokens[start:end]
        images = self._take_image_slots(end) if self._image_slots else ()
        cached = max(self.num_published_blocks * BLOCK_TOKENS - start, 0)
        span = Span(tokens, start, self.block_table[:], sample, images, awaited, (), cached)
        span.sequence, span.next_token = self.arrival, next(iter(self.tokens[end : end + 1]), None)
        span.is_first, self._has_run = not self._has_run, True
        span.scoring = self._scoring(start, end) if self.is_scoring else None
        return span

    def record_scores(self, scoring: Scoring, records: bytes) -> Scores:
        self.num_scored = scoring.start + len(scoring.tokens)
        self.is_scoring = self.num_scored < self._prompt_length - 1
        return Scores(self.submit.request, scoring.start, records)

    def extend(self, tokens: list[int], max_length: int) -> Finish | None:
        """Appends sampled tokens up to the first that ends the output, and returns the reason."""
        max_length -= self.draft_shift.ahead
        if self.matcher:
            self.matcher.extend(tokens)
        for token in tokens:
            self.tokens.append(token)
            if self._restrictions:
                self._restrictions = self._restrictions.after([token])
            if len(self.tokens) % BLOCK_TOKENS == 0:
                self._hash_new_blocks()
            if token in self.submit.stop_tokens:
                return "stop"
            if self.num_generated >= self.submit.max_tokens or len(self.tokens) > max_length:
                return "length"
        return None

    def _scoring(self, start: int, end: int) -> Scoring | None:
        """After a preemption or a move, a span may run tokens that have been scored already."""
        start = max(start, self.num_scored)
        tokens = self.tokens[start + 1 : min(end + 1, self._prompt_length)]
        return Scoring(start, tokens, self.submit.prompt_logprobs or 0) if tokens else None

    def _awaits_mask(self) -> bool:
        if not self.matcher:
            return False
        return not self.matcher.is_ready(has_pending_token=bool(self.pending_spans))

    def _hash_new_blocks(self) -> None:
        parent = self.hashes[-1] if self.hashes else self.submit.root
        first = len(self.hashes) * BLOCK_TOKENS
        self.hashes += block_hashes(parent, self.tokens[first:], self.submit.images, first)

    def _take_image_slots(self, end: int) -> list[ImageSlot]:
        """Returns the slots that begin before `end`, and drops those that also end by then."""
        slots = [slot for slot in self._image_slots.values() if slot.image.start < end]
        for image in (slot.image for slot in slots):
            if image.start + image.length <= end:
                del self._image_slots[image.start]
        return slots

    def _images_ahead(self) -> list[Image]:
        images = self.submit.images if self.num_computed_tokens < self._prompt_length else ()
        return [image for image in images if image.start + image.length > self.num_computed_tokens]

    def _sample_request(self) -> SampleRequest:
        sampling, position = self._shared.sampling, self.num_computed_tokens
        sample = SampleRequest(sampling, self.choice, position, self._prompt_length, None)
        sample.dense_bias, sample.restrictions = self._shared.dense_bias, self._restrictions
        if sampling.penalizes:
            sample.history = self._shared.distinct + self.output
        if matcher := self.matcher:
            sample.matcher = matcher
            sample.mask = None if self.pending_spans else matcher.mask()
        return sample
