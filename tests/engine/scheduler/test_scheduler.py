"""The real scheduler, over a stand-in runner whose memory shows any misuse of a block."""

from collections import Counter, defaultdict, deque
from itertools import product
from types import MappingProxyType

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton.hashing import block_hashes
from baton.messages import Peer, Prefetch, Refused, Started, Tokens
from baton.rates import Rates
from decode.policy import DecodePolicy
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.offload import OffloadManager
from engine.scheduler.plan import PENDING_TOKEN, Sampled
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import State
from engine.scheduler.speculation import Draft, Speculator, verify_drafts
from tests.support.orders import ROOT, order, prompt

SOURCE = Peer("holder", "", "")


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

    def finish(self, sequence):
        pass


class Engine:
    """A token's "KV" is the token, and sampling reads the whole history back from the blocks."""

    def __init__(
        self, blocks=64, max_running=4, max_queued=100, overlaps=False, tiered=False, drafter=None
    ):
        policy = DecodePolicy(32, max_running, max_queued)
        pool = BlockPool(blocks)
        rates = Rates(seconds_per_token=1, seconds_per_host_block=1, seconds_per_disk_block=2)
        sizes = {"host": 7, "disk": 20} if tiered else {}
        self.offload = OffloadManager(
            pool, {k: BlockPool(n) for k, n in sizes.items()}, Calibration(rates)
        )
        cheap = Calibration(Rates(seconds_per_step=1, seconds_per_decode=0.05))
        speculator = drafter and Speculator(drafter, cheap, pool)
        self.scheduler = Scheduler(pool, policy, self.offload, None, speculator, overlaps)
        self.memory, self.computed, self.notices, self.sampled = {}, 0, [], []

    def write(self, table, start, tokens):
        for position, token in enumerate(tokens, start):
            self.memory[table[position // 16], position % 16] = token

    def run(self, plan):
        results = []
        for span in plan.spans:
            awaited = [result.tokens for sample, result in self.sampled if sample is span.awaited]
            assert (PENDING_TOKEN in span.tokens) == bool(span.awaited) == bool(awaited)
            self.write(span.block_table, span.start, awaited[0] if awaited else span.tokens)
            self.computed += len(span.tokens)
            end = span.start + len(span.tokens)
            history = [self.memory[span.block_table[i // 16], i % 16] for i in range(end)]
            results += [
                Sampled([next_token(history[: p.position], p.choice)]) for p in span.samples
            ]
        results = verify_drafts(plan.spans, results)
        self.sampled = [(s.sample, r) for s, r in zip(plan.spans, results, strict=True) if s.sample]
        self.scheduler.commit(plan, results)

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


class SchedulerMachine(RuleBasedStateMachine):
    """Requests, aborts, fetches and overlapped steps in any order, in a pool that is too small."""

    max_plans, options = 3, MappingProxyType({})

    def __init__(self):
        super().__init__()
        self.engine = Engine(blocks=9, **self.options)
        self.copies, self.has_lost = self.engine.offload.copies, False
        self.scheduler = self.engine.scheduler
        self.requests, self.aborted, self.fetches, self.plans = {}, set(), {}, deque()

    @rule(
        family=st.integers(0, 2),
        length=st.sampled_from([1, 15, 16, 17, 32, 47, 80, 100]),
        max_tokens=st.sampled_from([0, 1, 3, 20, 40]),
        choices=st.integers(1, 3),
        source=st.sampled_from([None, SOURCE]),
        sessions=st.sampled_from([{}, {b"s": 0}]),
        is_background=st.booleans(),
        root=st.sampled_from([ROOT, ROOT, b"o" * 16]),
    )
    def submit(self, family, length, max_tokens, **rest):
        name = str(len(self.requests))
        self.requests[name] = order(name, prompt(length, family), max_tokens, **rest)
        assert self.scheduler.submit(self.requests[name])

    @rule(family=st.integers(0, 2), length=st.sampled_from([16, 96]))
    def prefetch(self, family, length):
        name = str(len(self.requests))
        self.requests[name] = order(name, prompt(length, family), 0)  # it must generate nothing
        assert self.scheduler.prefetch(prefetch(name, self.requests[name].tokens))

    @precondition(lambda self: self.requests)
    @rule(data=st.data(), choice=st.sampled_from([None, 0, 1]))
    def abort(self, data, choice):
        name = data.draw(st.sampled_from(sorted(self.requests)))
        self.scheduler.abort(name, choice)
        self.aborted |= {(name, index) for index in range(3) if choice in (None, index)}

    @precondition(lambda self: len(self.plans) < self.max_plans)
    @rule()
    def plan(self):
        plan = self.scheduler.plan()
        self.fetches |= {fetch.request: fetch for fetch in plan.fetches}
        if plan.spans:
            self.plans.append(plan)

    @rule(steps=st.sampled_from([1, 1, 2, 15]))
    def run(self, steps):
        for _ in range(steps):
            if len(self.plans) < self.max_plans:
                self.plan()
            if self.plans:
                self.engine.run(self.plans.popleft())

    @precondition(lambda self: self.fetches)
    @rule(blocks=st.integers(0, 6))
    def end_a_fetch(self, blocks):
        name, fetch = self.fetches.popitem()
        if self.scheduler.is_fetching(name):
            tokens = self.requests[name].tokens
            end = min(fetch.first + blocks, (len(tokens) - 1) // 16)
            if end > fetch.first:
                self.engine.write(
                    fetch.blocks, fetch.first * 16, tokens[fetch.first * 16 : end * 16]
                )
                self.scheduler.fetched(name, end)
            self.scheduler.end_fetch(name)

    @precondition(lambda self: self.copies)
    @rule(lost=st.sampled_from([0, 0, 0, 0, 2]), last=st.booleans())
    def end_a_copy(self, lost, last):
        copy = self.copies.pop(-last)
        self.has_lost |= copy.is_load and lost > 0
        self.engine.copy(copy, lost)

    @invariant()
    def no_block_is_held_without_its_parent(self):
        """Routers rely on it. Only a damaged tier may have gaps."""
        tiers = [] if self.has_lost else self.engine.offload.pools.values()
        for pool, submit in product([self.scheduler.pool, *tiers], self.requests.values()):
            held = [bool(pool.find(block_hash)) for block_hash in submit.hashes]
            assert held == sorted(held, reverse=True)

    @invariant()
    def pins_equal_holders_and_only_published_blocks_are_shared(self):
        sequences = self.scheduler._admitted
        held = Counter(block for s in sequences for block in s.block_table)
        held.update(block for blocks in self.scheduler.kv_cache._deferred for block in blocks)
        held.update(block for copy in self.copies for block in copy.blocks)
        assert held == self.scheduler.pool._pins
        own = (s for s in sequences if s.state is not State.LOADING)
        assert all(
            held[block] == 1 for s in own for block in s.block_table[s.num_published_blocks :]
        )
        assert all(
            block in held for p in self.plans for span in p.spans for block in span.block_table
        )

    def teardown(self):
        for _ in range(20_000):
            if not (self.plans or self.copies or any(map(self.scheduler.has, self.requests))):
                break
            self.run(1)
            if self.fetches:
                self.end_a_fetch(2)
            if self.copies:
                self.end_a_copy(0, False)
        assert not any(tier.in_use for tier in self.engine.offload.pools.values())
        load = self.scheduler.load()
        assert (load.running, load.waiting, load.blocks_in_use) == (0, 0, 0)
        outputs = self.engine.outputs()
        for name, submit in self.requests.items():
            for choice in range(submit.choices):
                got, expected = outputs[name, choice], expected_output(submit, choice)
                assert got == (expected[: len(got)] if (name, choice) in self.aborted else expected)


class Overlapping(SchedulerMachine):
    """Decodes are planned again while their token is being sampled, and there are tiers."""

    max_plans, options = 2, MappingProxyType({"overlaps": True, "tiered": True})


class Drafting(SchedulerMachine):
    options = MappingProxyType({"drafter": Oracle(), "max_running": 12})


class DraftingOverlapped(SchedulerMachine):
    max_plans, options = 2, Overlapping.options | Drafting.options


TestScheduler, TestOverlapping = SchedulerMachine.TestCase, Overlapping.TestCase
TestScheduler.settings = TestOverlapping.settings = settings(
    max_examples=300, stateful_step_count=40
)
TestDrafting, TestDraftingOverlapped = Drafting.TestCase, DraftingOverlapped.TestCase
TestDrafting.settings = TestDraftingOverlapped.settings = settings(
    max_examples=100, stateful_step_count=40
)


def test_accepted_drafts_save_steps_and_their_blocks_serve_the_next_turn():
    engine, first, steps = Engine(max_running=32, drafter=Oracle()), order("a", prompt(20), 61), 0
    engine.scheduler.submit(first)
    while (plan := engine.scheduler.plan()).spans:
        engine.run(plan)
        steps += 1
    load = engine.scheduler.load()
    assert steps == 61 - load.accepted_drafts < 20
    assert engine.computed == 20 + steps - 1 + load.drafted_tokens
    engine.scheduler.submit(order("b", first.tokens + expected_output(first, 0)))
    assert engine.finish().notices_of(Started)[-1].cached_tokens == 80


def test_drafts_take_no_batch_slot_from_a_decode_and_none_are_made_for_background_work():
    for count, fields, is_drafted in (
        (3, {}, True),
        (4, {}, False),
        (1, {"is_background": True}, False),
    ):
        engine = Engine(drafter=Oracle())
        for name in map(str, range(count)):
            engine.scheduler.submit(order(name, prompt(5, name), 9, **fields))
        assert bool(engine.finish().scheduler.load().drafted_tokens) == is_drafted


def test_overlap_keeps_a_decode_in_every_step_and_wastes_one_only_on_a_stop():
    for stops, steps in ((frozenset(), 4), (frozenset(range(3)), 2)):
        engine = Engine(overlaps=True)
        engine.scheduler.submit(order("a", prompt(16), 4, stop_tokens=stops))
        plans = [engine.scheduler.plan()]
        while plans[-1].spans:
            plans.append(engine.scheduler.plan())
            engine.run(plans[-2])
        assert [len(plan.spans) for plan in plans] == [1] * steps + [0]
        assert len(engine.outputs()["a", 0]) == (1 if stops else 4)
        assert engine.scheduler.load().blocks_in_use == 0


def test_generated_blocks_serve_the_next_turn():
    engine, first = Engine(), order("a", prompt(20), 45)
    engine.scheduler.submit(first)
    engine.finish().scheduler.submit(order("b", first.tokens + expected_output(first, 0) + [5]))
    assert [started.cached_tokens for started in engine.finish().notices_of(Started)] == [0, 64]


def test_sessions_and_shared_prefixes_outlast_one_off_prompts_but_not_for_ever():
    engine, names = Engine(blocks=12), map(str, range(999))

    def serve(*prompts, **fields):
        for tokens in prompts:
            engine.scheduler.submit(order(next(names), tokens, 1, **fields))
            engine.finish()

    def held(tokens):
        return len(engine.scheduler.pool.match(order("", tokens).hashes))

    live, shared, once = prompt(33, "live"), prompt(32, "shared"), prompt(33, "once")
    serve(live, sessions={b"s": 0})
    serve(shared + prompt(40, 1), shared + prompt(40, 2), once)
    serve(*(prompt(65, seed) for seed in range(4)))
    assert (held(live), held(shared + prompt(40, 2)), held(once)) == (2, 2, 0)
    serve(*(prompt(65, seed) for seed in range(4, 20)))
    assert (held(live), held(shared)) == (0, 0)


def test_a_prefetch_loads_past_a_full_batch_and_neither_computes_nor_crowds_out_its_request():
    engine = Engine(blocks=8, max_running=1, tiered=True)
    scheduler, pool = engine.scheduler, engine.scheduler.pool
    scheduler.submit(order("first", prompt(64), 0))
    engine.finish()
    while engine.offload.copies:
        engine.copy(engine.offload.copies.pop())
    pool.unpin(pool.take(8))
    assert scheduler.prefetch(command := prefetch("prefetch", prompt(96)))
    assert scheduler.submit(order("decode", prompt(20, 1), 9, may_queue=False))
    engine.run(scheduler.plan())
    engine.copy(engine.offload.copies.pop())
    engine.run(scheduler.plan())
    assert not scheduler.has("prefetch")
    assert (len(pool.match(command.hashes)), engine.computed) == (4, 64 + 20 + 1)


def test_choices_and_identical_requests_compute_a_shared_prompt_once():
    engine = Engine(max_running=8)
    engine.scheduler.submit(order("a", prompt(129), 1, choices=4))
    engine.scheduler.submit(order("b", prompt(129), 1))
    assert engine.finish().computed == 129 + 4


def test_the_youngest_is_preempted_and_loses_nothing():
    engine = Engine(blocks=6)
    requests = [order(name, prompt(30, name), 60) for name in "ab"]
    for submit in requests:
        engine.scheduler.submit(submit)
    outputs = engine.finish().outputs()
    assert engine.scheduler.load().preemptions > 0
    assert [notice.request for notice in engine.notices_of(Tokens) if notice.finish] == ["a", "b"]
    assert all(outputs[submit.request, 0] == expected_output(submit, 0) for submit in requests)


def test_memory_is_not_reserved_for_max_tokens_and_a_full_pool_ends_the_output():
    engine = Engine(blocks=3)
    engine.scheduler.submit(order("a", prompt(10), 32_000))
    assert len(engine.finish().outputs()["a", 0]) == 3 * 16 - 10 + 1
    assert engine.notices_of(Tokens)[-1].finish == "length"


def test_a_commit_may_accept_no_token_or_several():
    engine = Engine()
    engine.scheduler.submit(order("a", prompt(15), 10, stop_tokens=frozenset([9])))
    for tokens in ([], [1, 2, 3], [4, 9, 5]):
        engine.scheduler.commit(engine.scheduler.plan(), [Sampled(tokens)])
    emitted = [(notice.tokens, notice.finish) for notice in engine.notices_of(Tokens)]
    assert emitted == [([1, 2, 3], None), ([4, 9], "stop")]


def test_the_queue_is_bounded():
    engine = Engine(blocks=4, max_running=1, max_queued=1)
    assert not engine.scheduler.submit(order("long", prompt(65)))
    assert engine.scheduler.submit(order("a", prompt(5), may_queue=False))
    assert not engine.scheduler.submit(order("impatient", prompt(5), may_queue=False))
    assert engine.scheduler.submit(order("b", prompt(5)))
    assert not engine.scheduler.submit(order("c", prompt(5)))
    assert [notice.reason for notice in engine.notices_of(Refused)] == ["too_long", "busy", "busy"]


def test_many_choices_leave_room_for_others_and_count_towards_the_bound():
    engine = Engine(max_running=4, max_queued=8)
    assert engine.scheduler.submit(order("many", prompt(5), 50, choices=10))
    assert not engine.scheduler.submit(order("more", prompt(5), choices=3))
    assert engine.scheduler.submit(order("one", prompt(5), 1))
    engine.run(engine.scheduler.plan())
    assert engine.outputs()["one", 0]
    assert len(engine.finish().outputs()["many", 9]) == 50
