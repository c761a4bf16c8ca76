"""The real scheduler, over a stand-in runner whose memory shows any misuse of a block."""

from collections import defaultdict
from concurrent.futures import Future
from itertools import product
from types import SimpleNamespace

from baton.blocks import UNSETTLED_TOKENS
from baton.hashing import block_hashes
from baton.messages import Prefetch, Tokens
from baton.rates import Rates
from decode.policy import DecodePolicy
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.offload import OffloadManager
from engine.scheduler.plan import PENDING_TOKEN, Sampled
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import NO_SHIFT, DraftShift
from engine.scheduler.speculation import Guess, Speculator, verify_drafts
from tests.support.submits import ROOT


def draft_model(fixed_tokens=0, behind=1):
    return SimpleNamespace(fixed_tokens=fixed_tokens, shift=DraftShift(1, behind))


def next_token(history, choice):
    return hash((tuple(history), choice)) % 3


def guessed_token(history, choice):
    return next_token(history, choice) + (hash((*history, 9)) % 7 == 0)


def expected_output(submit, choice):
    history = list(submit.tokens)
    for _ in range(submit.max_tokens):
        history.append(next_token(history, choice))
    return history[len(submit.tokens) :]


def prefetch(request, tokens):
    return Prefetch(request=request, root=ROOT, hashes=block_hashes(ROOT, tokens))


class Oracle:
    """A drafter that knows the output, and is wrong about one token in seven."""

    max_tokens = 20

    def propose(self, decodes, seconds):
        return [self.guess(sequence) for sequence in decodes]

    def guess(self, sequence):
        history = list(sequence.tokens)
        for _ in range(self.max_tokens):
            history.append(guessed_token(history, sequence.choice))
        return Guess(history[-self.max_tokens :], [0.9] * self.max_tokens)

    def look_ahead(self, sequence):
        pass

    def finish(self, sequence):
        pass


class Matcher:
    """A grammar whose "mask" is the output that it was asked about. One mask in five is late."""

    is_slow, lookahead = False, None

    def __init__(self):
        self.output, self.is_open, self.is_late = [], False, False

    def start(self):
        self.is_open = True

    def close(self):
        self.is_open = False

    def extend(self, tokens):
        self.output += tokens

    def is_ready(self, *, has_pending_token):
        return not (has_pending_token and (self.is_late or self.is_slow))

    def mark_late(self):
        self.is_late = True

    def mask(self):
        mask, self.is_late = self.mask_after([]), False
        return mask

    def mask_after(self, tokens):
        mask, output = Future(), [*self.output, *tokens]
        if self.is_late or self.is_slow or hash((*output, len(output))) % 5:
            mask.set_result(output)
        return mask


class Engine:
    """A token's "KV" is the token, and sampling reads the whole history back from the blocks.

    With `draft_model`, a second memory holds the draft's KV, which is written one token ahead.
    With `slots`, a state is the tokens that it has seen, and how many of those are settled.
    """

    def __init__(
        self,
        blocks=64,
        max_running=4,
        max_queued=100,
        overlaps=False,
        tiered=False,
        drafter=None,
        dcp=1,
        draft_model=None,
        slots=0,
    ):
        policy = DecodePolicy(32, max_running, max_queued)
        pool = BlockPool(blocks, dcp=dcp)
        rates = Rates(seconds_per_token=1, seconds_per_host_block=1, seconds_per_disk_block=2)
        sizes = {"host": 7, "disk": 20} if tiered else {}
        self.offload = OffloadManager(
            pool, {k: BlockPool(n - n % dcp, dcp=dcp) for k, n in sizes.items()}, Calibration(rates)
        )
        tiers = {tier: BlockPool(size // 3) for tier, size in sizes.items()}
        self.state_offload = OffloadManager(BlockPool(slots), tiers, Calibration(rates), 2)
        self.state_offload.copies, self.states = self.offload.copies, {}
        cheap = Calibration(Rates(seconds_per_step=1, seconds_per_decode=0.05))
        speculator = drafter and Speculator(drafter, cheap, pool, draft_model, bool(slots))
        self.has_draft_model = bool(draft_model)
        self.shift = draft_model.shift if draft_model else NO_SHIFT
        states = self.state_offload if slots else None
        self.scheduler = Scheduler(
            pool, policy, self.offload, None, speculator, overlaps, None, self.shift, states
        )
        self.memory, self.computed, self.notices = {}, 0, []
        self.masks = []  # each mask is listed with the output that it was used for

    def write(self, table, start, tokens, parts=("target", "draft")):
        for position, token in enumerate(tokens, start):
            block = table[position // 16]
            assert block not in self.scheduler.pool._hash_of, "a published block may be shared"
            self.memory |= {(block, position % 16, part): token for part in parts}

    def read(self, span, end, part="target"):
        return [self.memory[span.block_table[i // 16], i % 16, part] for i in range(end)]

    def run(self, plan):
        results = []
        for span in plan.spans:
            assert PENDING_TOKEN not in span.tokens
            self.guess(span)
            parts = ["target"] if self.has_draft_model else ["target", "draft"]
            written = span.tokens[span.num_cached :]
            self.write(span.block_table, span.start + span.num_cached, written, parts)
            self.computed += len(span.tokens)
            history = self.read(span, span.start + len(span.tokens))
            if self.scheduler.kv_cache.states:
                self.update_state(span, history)
            results += (sampled := [self.sample(s, history[: s.position]) for s in span.samples])
            if self.has_draft_model:
                self.follow(span, history, sampled)
        results = verify_drafts(plan.spans, results)
        # As in the real runner, the next step learns its pending tokens before this one's commit.
        result_of = dict(zip(map(id, plan.spans), results, strict=True))
        for span in self.scheduler.in_flight[-1].spans:
            if id(span.awaited) in result_of:
                span.resolve(result_of[id(span.awaited)].tokens)
                self.guess(span)
        self.scheduler.commit(plan, results)

    def update_state(self, span, history):
        published = self.state_offload.pool._hash_of
        assert span.slot and span.slot not in published and span.saves not in published
        settled, seen = self.states[span.restores or span.slot] if span.start else (0, [])
        assert settled <= span.start and seen[: span.start] == history[: span.start]
        assert 0 < len(history) - span.settled <= UNSETTLED_TOKENS
        self.states[span.slot] = self.states[span.saves] = max(settled, span.settled), history

    def guess(self, span):
        while len(span.draft_samples) < span.num_drafts:
            end = span.start + len(span.tokens)
            span.add_draft(guessed_token(self.read(span, end, "draft"), span.sample.choice))
            self.write(span.block_table, end, span.tokens[-1:], ["draft"])

    def follow(self, span, history, sampled):
        known = history[: len(history) - len(span.draft_samples)]
        ahead = [(each.tokens or [-1])[0] for each in sampled]
        ahead += [] if span.next_token is None else [span.next_token]
        start = span.start + (span.num_cached > 0 or not span.is_first)
        assert not (self.shift.behind and start == span.start > 0), "its state is not in this step"
        tokens = [*known[start:], *ahead]
        skipped = span.unwritten(start, len(tokens))
        self.write(span.block_table, start + skipped, tokens[skipped:], ["draft"])
        # A span that awaited a late mask's token is void, and that token is garbage.
        is_void = span.sample and span.sample.matcher and not span.sample.mask
        assert is_void or self.read(span, len(known), "draft") == known

    def sample(self, request, history):
        if request.matcher:
            if not (request.mask and request.mask.done()):
                return Sampled()
            self.masks.append((request.mask.result(), history[request.prompt_length :]))
        return Sampled([next_token(history, request.choice)])

    def copy(self, copy, lost=0):
        """Carries out a copy to or from a tier, except for its last `lost` blocks."""
        count = max(len(copy.indices) - lost, 0)
        for index in copy.indices[:count]:
            ends = [copy.blocks[index], (copy.tier, copy.slots[index])]
            source, target = reversed(ends) if copy.is_load else ends
            if copy.is_state:
                self.states[target] = self.states[source]
                continue
            self.memory |= {
                (target, *at): self.memory[source, *at]
                for at in product(range(16), ["target", "draft"])
            }
        (self.state_offload if copy.is_state else self.offload).end_copy(copy, count)
        self.scheduler.end_load(copy, count)

    def finish(self):
        while (plan := self.scheduler.plan()).spans:
            self.run(plan)
        return self

    def notices_of(self, kind):
        self.notices += self.scheduler.take_notices()
        return [notice for notice in self.notices if isinstance(notice, kind)]

    def outputs(self):
        outputs = defaultdict(list)
        for notice in self.notices_of(Tokens):
            assert notice.position == len(outputs[notice.request, notice.choice])
            outputs[notice.request, notice.choice] += notice.tokens
        return outputs
