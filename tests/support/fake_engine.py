"""The real scheduler, over a stand-in runner whose memory shows any misuse of a block."""

from collections import defaultdict
from concurrent.futures import Future
from itertools import product

from baton.hashing import block_hashes
from baton.messages import Prefetch, Tokens
from baton.rates import Rates
from decode.policy import DecodePolicy
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.offload import OffloadManager
from engine.scheduler.plan import PENDING_TOKEN, Sampled
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.speculation import Draft, Speculator, verify_drafts
from tests.support.submits import ROOT


def next_token(history, choice):
    return hash((tuple(history), choice)) % 3


def expected_output(submit, choice):
    history = list(submit.tokens)
    for _ in range(submit.max_tokens):
        history.append(next_token(history, choice))
    return history[len(submit.tokens) :]


def prefetch(request, tokens):
    return Prefetch(request=request, root=ROOT, hashes=block_hashes(ROOT, tokens))


class Oracle:
    """A drafter that knows the output, and is wrong about one token in seven."""

    def propose(self, decodes, max_tokens):
        return [self.draft(sequence, min(max_tokens, 20)) for sequence in decodes]

    def draft(self, sequence, count):
        history = list(sequence.tokens)
        for _ in range(count):
            history.append(next_token(history, sequence.choice) + (hash((*history, 9)) % 7 == 0))
        return Draft(history[-count:], [0.9] * count)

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

    def mask(self, drafts):
        mask, output = Future(), [*self.output, *drafts]
        if self.is_late or self.is_slow or hash((*output, len(output))) % 5:
            mask.set_result(output)
        self.is_late = False
        return mask

    def mask_after(self, token):
        return self.mask([token])


class Engine:
    """A token's "KV" is the token, and sampling reads the whole history back from the blocks."""

    def __init__(
        self,
        blocks=64,
        max_running=4,
        max_queued=100,
        overlaps=False,
        tiered=False,
        drafter=None,
        dcp=1,
    ):
        policy = DecodePolicy(32, max_running, max_queued)
        pool = BlockPool(blocks, dcp=dcp)
        rates = Rates(seconds_per_token=1, seconds_per_host_block=1, seconds_per_disk_block=2)
        sizes = {"host": 7, "disk": 20} if tiered else {}
        self.offload = OffloadManager(
            pool, {k: BlockPool(n - n % dcp, dcp=dcp) for k, n in sizes.items()}, Calibration(rates)
        )
        cheap = Calibration(Rates(seconds_per_step=1, seconds_per_decode=0.05))
        speculator = drafter and Speculator(drafter, cheap, pool)
        self.scheduler = Scheduler(pool, policy, self.offload, None, speculator, overlaps)
        self.memory, self.computed, self.notices, self.sampled = {}, 0, [], []
        self.masks = []  # each mask is listed with the output that it was used for

    def write(self, table, start, tokens):
        for position, token in enumerate(tokens, start):
            block = table[position // 16]
            assert block not in self.scheduler.pool._hash_of, "a published block may be shared"
            self.memory[block, position % 16] = token

    def run(self, plan):
        results = []
        for span in plan.spans:
            awaited = [result.tokens for sample, result in self.sampled if sample is span.awaited]
            assert (PENDING_TOKEN in span.tokens) == bool(span.awaited) == bool(awaited)
            # After a late mask, the device goes on with a token that is then thrown away.
            written = ((awaited[0] or [-1]) if awaited else span.tokens)[span.is_cached :]
            self.write(span.block_table, span.start + span.is_cached, written)
            self.computed += len(span.tokens)
            end = span.start + len(span.tokens)
            history = [self.memory[span.block_table[i // 16], i % 16] for i in range(end)]
            results += [self.sample(each, history[: each.position]) for each in span.samples]
        results = verify_drafts(plan.spans, results)
        self.sampled = [(s.sample, r) for s, r in zip(plan.spans, results, strict=True) if s.sample]
        # As in the real runner, the next step learns its pending tokens before this one's commit.
        for span, (sample, result) in product(self.scheduler.in_flight[-1].spans, self.sampled):
            if span.awaited is sample and span.sample and result.tokens:
                span.sample.append(result.tokens[0])
        self.scheduler.commit(plan, results)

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
            self.memory |= {(target, slot): self.memory[source, slot] for slot in range(16)}
        self.offload.end_copy(copy, count)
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
