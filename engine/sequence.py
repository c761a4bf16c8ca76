"""One choice of one request, as the scheduler sees it."""

from array import array
from enum import Enum, auto

from baton.hashing import block_hashes, reusable_blocks
from baton.messages import Finish, Submit
from baton.specs import BLOCK_TOKENS
from engine.plan import Guide, Pick, Span


class State(Enum):
    WAITING = auto()  # holds no blocks
    FETCHING = auto()  # holds blocks that a transfer is filling
    RUNNING = auto()
    ENDED = auto()


class Sequence:
    """There are no phases: only tokens that are known, and how many of them are computed."""

    def __init__(self, submit: Submit, choice: int, arrival: int, guide: Guide | None) -> None:
        self.guide = guide
        self.submit = submit
        self.choice = choice
        self.arrival = arrival
        self.state = State.WAITING
        self.tokens = array("i", submit.tokens)
        self.hashes = list(submit.hashes)
        self.blocks = array("i")
        self.planned = 0  # tokens computed, or in a step that is in flight
        self.published = 0  # leading blocks that the cache knows
        self.tenure = 0  # grows whenever the blocks are given up, which voids steps in flight
        # The other choices wait for the first, and so share its blocks.
        self.wants_fetch = submit.source is not None and choice == 0
        self.held_before_fetch: int | None = None
        self.fetched_tokens = 0
        self.is_following = False  # has waited for blocks that another sequence was computing
        self.has_started = False

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.planned

    @property
    def runnable(self) -> int:
        """The last token waits for the grammar to compile, and the others need not."""
        return max(0, self.pending - bool(self.guide and not self.guide.is_ready))

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.submit.tokens)

    @property
    def reusable(self) -> int:
        """How many leading blocks may come from a cache."""
        return reusable_blocks(len(self.tokens)) if self.submit.max_tokens else len(self.hashes)

    def advance(self, count: int) -> Span:
        start, self.planned = self.planned, self.planned + count
        picks = self.submit.max_tokens and not self.pending
        tokens = self.tokens[start : self.planned]
        images = [i for i in self.submit.images if start - i.length < i.start < self.planned]
        return Span(tokens, start, self.blocks[:], self._pick() if picks else None, images)

    def append(self, token: int) -> Finish | None:
        self.tokens.append(token)
        if len(self.tokens) % BLOCK_TOKENS == 0:
            parent = self.hashes[-1] if self.hashes else self.submit.root
            first = len(self.tokens) - BLOCK_TOKENS
            self.hashes += block_hashes(parent, self.tokens[first:], self.submit.images, first)
        if token in self.submit.stop_tokens:
            return "stop"
        return "length" if self.generated >= self.submit.max_tokens else None

    def _pick(self) -> Pick:
        sampling = self.submit.sampling
        history = self.tokens[:] if sampling.penalizes else None
        prompt = len(self.submit.tokens)
        output = self.tokens[prompt:] if self.guide else ()
        return Pick(sampling, self.choice, len(self.tokens), prompt, history, self.guide, output)
