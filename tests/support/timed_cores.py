"""Real engine cores, whose steps take modelled times."""

from collections import defaultdict
from itertools import pairwise
from zlib import crc32

from baton.messages import Tokens
from baton.pauses import PauseBound
from baton.rates import LONG_SPAN_TOKENS, Rates, pairs
from decode.policy import DecodePolicy
from engine.scheduler.plan import Sampled, StepOutput
from engine.worker.core import EngineCore
from tests.support.submits import make_submit

TARGET = 0.025
STEP, TOKEN, CONTEXT, PAIR = 5e-3, 2.5e-5, 2e-8, 3e-9  # about K2.5's on eight H100
TRUE = Rates(STEP, TOKEN, CONTEXT, TOKEN, PAIR / 4, 0, 0, 0, 0, PAIR, 100 * PAIR)


def attention_seconds(span):
    attended = pairs(span.start, span.start + len(span.tokens))
    if len(span.tokens) >= LONG_SPAN_TOKENS:
        return PAIR * (attended / 4 + 100 * span.start)
    return PAIR * attended * (len(span.tokens) > 1) + CONTEXT * span.start


class Replica:
    """Runs real engine cores as a worker's loop does, on a clock that only steps advance."""

    def __init__(
        self, rates=TRUE, workers=1, overlaps=False, policy=None, target=TARGET, blocks=20_000
    ):
        self.overlaps, self.now, self.slowdown, self.running = overlaps, 0.0, 1, None
        policy, bound = (
            policy or DecodePolicy(2048, 256, 256),
            PauseBound(target, False, workers > 1),
        )
        core_type = type("Core", (EngineCore,), {"now": lambda _: self.now})
        self.cores = [core_type(blocks, policy, {}, overlaps, bound=bound) for _ in range(workers)]
        for core in self.cores:
            core.calibration.rates, core.calibration.shortest_step = rates, STEP
        self.attention_seconds, self.host_seconds = attention_seconds, 0
        self.times, self.chunks, self.backlog = defaultdict(list), defaultdict(list), 0

    def submit(self, name, length, max_tokens=1, worker=-1, cached=0, **rest):
        submit = make_submit(name, [crc32(name.encode()) >> 2] * length, max_tokens, **rest)
        pool = (scheduler := self.cores[worker].scheduler).pool
        blocks = pool.take(cached // 16)
        for block, block_hash in zip(blocks, submit.hashes, strict=False):
            pool.publish(block, block_hash)
        pool.unpin(blocks)
        assert scheduler.submit(submit)

    def stream(self, count=1, length=20, cached=0):
        for index in range(count):
            self.submit(f"stream {index}", length, 10**5, 0, cached)
        self.run_until(f"stream {count - 1}")

    def step(self):
        plans = [core.scheduler.plan() for core in self.cores]
        if len(plans) > 1:
            ballots = [core.ballot(plan) for core, plan in zip(self.cores, plans, strict=True)]
            for core, plan in zip(self.cores, plans, strict=True):
                core.record_vote(plan, list(map(max, *ballots)))
        if self.overlaps:
            plans, self.running = self.running, plans
        if plans:
            self.finish(plans)

    def finish(self, plans):
        # Workers wait for the slowest attention, and all compute the largest batch's experts.
        tokens = max(sum(len(span.tokens) for span in plan.spans) for plan in plans)
        attention = max(sum(map(self.attention_seconds, plan.spans)) for plan in plans)
        seconds = (STEP + TOKEN * tokens + attention) * self.slowdown
        self.now += seconds + self.host_seconds
        for core, plan in zip(self.cores, plans, strict=True):
            for span, (owner, _) in zip(plan.spans, plan.owners, strict=True):
                self.chunks[owner.submit.request].append(len(span.tokens))
            if plan.spans:
                results = [Sampled([1] if span.sample else []) for span in plan.spans]
                core.commit(StepOutput(plan.spans, results, seconds))
            for notice in core.scheduler.take_notices():
                if isinstance(notice, Tokens):
                    self.times[notice.request].append(self.now)
        self.now += self.cores[0].pause_after(plans[0], seconds, self.backlog)

    def run_until(self, *names):
        """Runs until each has had a token, and returns how long that took."""
        began = self.now
        while not all(self.times[name] for name in names):
            self.step()
            self.cores[-1].budget.tick(0.5, has_interactive=False)
            assert self.now - began < 600, "a prompt has stalled"
        return self.now - began

    def longest_pause(self):
        """In targets."""
        return max(b - a for times in self.times.values() for a, b in pairwise(times)) / TARGET
