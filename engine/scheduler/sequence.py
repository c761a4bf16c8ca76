"""One choice of one request, as the scheduler sees it."""

from array import array
from collections.abc import Collection
from enum import Enum, auto
from typing import TypeAlias

from baton.hashing import block_hashes, reusable_blocks
from baton.messages import Finish, Image, Submit
from baton.rates import Tier
from baton.specs import BLOCK_TOKENS
from engine.scheduler.plan import AWAITED, GrammarMatcher, ImageSlot, SampleRequest, Span
from engine.scheduler.restrictions import Rules

Tenant: TypeAlias = tuple[bytes, bool]  # an account's root hash, and whether in the background


class State(Enum):
    WAITING = auto()  # holds no blocks
    FETCHING = auto()  # holds blocks that a transfer is filling
    LOADING = auto()  # or that a tier is
    RUNNING = auto()
    ENDED = auto()


class Sequence:
    """There are no phases: only tokens that are known, and how many of them are computed."""

    def __init__(
        self,
        submit: Submit,
        index: int,
        arrival: int,
        matcher: GrammarMatcher | None,
        rules: Rules | None = None,
    ) -> None:
        self.matcher = matcher
        self.submit, self._prompt_length = submit, submit.prompt_length
        self.index = index  # among those of its request on this worker
        self.choice = list(submit.outputs)[index] if submit.outputs else index
        self.arrival = arrival
        self.is_background, self.tenant = submit.is_background, submit.tenant
        self.state = State.WAITING
        self.tokens = array("i", submit.tokens)
        self.hashes = list(submit.hashes)
        if submit.outputs and index:
            self._branch(submit.outputs[self.choice])
        self._progress = rules.start().after(self.output) if rules else None
        self.blocks = array("i")
        self.planned = 0  # tokens computed, or in a step that is in flight
        self.published = 0  # leading blocks that the cache knows
        self.epoch = 0  # grows whenever the blocks are given up, which voids steps in flight
        # The other choices wait for the first, and so share its blocks.
        self.wants_fetch = submit.source is not None and index == 0
        self.held_before_fetch: int | None = None
        self.fetched_tokens = 0
        self.has_loaded = False  # the tiers are asked once for each admission
        self.loaded: tuple[int, Tier] = 0, "device"  # tokens, and from where
        self.is_promoted = bool(submit.sessions) and not submit.is_background
        self.is_following = False  # has waited for blocks that another sequence was computing
        self.has_started = False
        self.drawing: list[
            SampleRequest
        ] = []  # in steps in flight, where the scheduler looks ahead
        # So that a penalty's cost in each step does not grow with the prompt.
        repeats = submit.sampling.repetition_penalty != 1
        self._distinct = array("i", set(submit.tokens[: self._prompt_length]) if repeats else ())
        self._slots: dict[int, ImageSlot] = {}  # by their image's start

    @property
    def length(self) -> int:
        """With the token that is being drawn, unless that is sure to be the last."""
        awaits = bool(self.drawing) and self.generated + 1 < self.submit.max_tokens
        return len(self.tokens) + awaits

    @property
    def pending(self) -> int:
        return self.length - self.planned

    @property
    def runnable(self) -> int:
        """Tokens wait for their image to be encoded, and the last for the grammar to compile."""
        end = self.length - bool(self.matcher and not self.matcher.is_ready)
        end = min(end, len(self.blocks) * BLOCK_TOKENS)
        for image in self._images_ahead():
            if (slot := self._slots.get(image.start)) is None or slot.rows is None:
                return max(0, min(end, image.start) - self.planned)
        return max(0, end - self.planned)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def output(self) -> "array[int]":
        return self.tokens[self._prompt_length :]

    @property
    def reusable(self) -> int:
        """How many leading blocks may come from a cache."""
        return reusable_blocks(len(self.tokens)) if self.submit.max_tokens else len(self.hashes)

    @property
    def awaits_image(self) -> bool:
        return any(slot.rows is None for slot in self._slots.values())

    def new_slots(self, reach: int, most: int | None = None) -> list[ImageSlot]:
        """For the images within `reach` tokens. Those further on would only take up memory."""
        slots = [
            ImageSlot(self.submit.request, image, max(0, self.planned - image.start))
            for image in self._images_ahead()
            if image.start < self.planned + reach and image.start not in self._slots
        ][:most]
        self._slots |= {slot.image.start: slot for slot in slots}
        return slots

    def drop_slots(self) -> None:
        for slot in self._slots.values():
            slot.is_wanted = False
        self._slots.clear()

    def advance(self, count: int) -> Span:
        start, self.planned = self.planned, self.planned + count
        picks = self.submit.max_tokens and not self.pending
        after = self.drawing[0] if self.planned > len(self.tokens) else None
        tokens = array("i", [AWAITED]) if after else self.tokens[start : self.planned]
        images = [slot for slot in self._slots.values() if slot.image.start < self.planned]
        for image in (slot.image for slot in images):
            if image.start + image.length <= self.planned:
                del self._slots[image.start]
        return Span(tokens, start, self.blocks[:], self._pick() if picks else None, images, after)

    def add_guesses(self, span: Span, guesses: list[int]) -> None:
        """Lengthens the span of its last token. They count as planned only once accepted."""
        span.tokens.extend(guesses)
        span.checks = [self._pick(guesses[: count + 1]) for count in range(len(guesses))]

    def append(self, token: int) -> Finish | None:
        self.tokens.append(token)
        if self._progress:
            self._progress = self._progress.after([token])
        if len(self.tokens) % BLOCK_TOKENS == 0:
            self._name_blocks()
        if token in self.submit.stop_tokens:
            return "stop"
        return "length" if self.generated >= self.submit.max_tokens else None

    def _branch(self, output: list[int]) -> None:
        """Puts its own output in the place of the first choice's."""
        self.tokens[self._prompt_length :] = array("i", output)
        del self.hashes[self._prompt_length // BLOCK_TOKENS :]
        self._name_blocks()

    def _name_blocks(self) -> None:
        parent = self.hashes[-1] if self.hashes else self.submit.root
        first = len(self.hashes) * BLOCK_TOKENS
        self.hashes += block_hashes(parent, self.tokens[first:], self.submit.images, first)

    def _images_ahead(self) -> list[Image]:
        images = self.submit.images if self.planned < self._prompt_length else ()
        return [image for image in images if image.start + image.length > self.planned]

    def _pick(self, guesses: Collection[int] = ()) -> SampleRequest:
        sampling, position = self.submit.sampling, self.planned + len(guesses)
        pick = SampleRequest(
            sampling, self.choice, position, self._prompt_length, None, self.matcher
        )
        if self._progress:
            pick.progress = self._progress.after(guesses)
        if sampling.penalizes or self.matcher:
            output = self.output + array("i", guesses)
            pick.history = self._distinct + output if sampling.penalizes else None
            pick.output = output if self.matcher else None
        return pick
