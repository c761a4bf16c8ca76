"""The scheduler's invariants, under random sequences of events."""

from collections import Counter, deque
from itertools import product
from types import MappingProxyType

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from baton.messages import Peer
from engine.scheduler.sequence import State
from tests.support.fake_engine import (
    Engine,
    Matcher,
    Oracle,
    draft_model,
    expected_output,
    prefetch,
)
from tests.support.submits import ROOT, make_submit, prompt

SOURCE = Peer("holder", "", "")


class SchedulerMachine(RuleBasedStateMachine):
    """Requests, aborts, fetches and overlapped steps in any order, in a pool that is too small."""

    max_plans, options, scale = 3, MappingProxyType({}), 1

    def __init__(self):
        super().__init__()
        self.engine = Engine(blocks=9 * self.scale, **self.options)
        self.copies, self.has_lost = self.engine.offload.copies, False
        self.scheduler = self.engine.scheduler
        self.requests, self.aborted, self.fetches, self.plans = {}, set(), {}, deque()
        self.matchers = []

    def prompt(self, length, family):
        return prompt(length, family)

    @rule(
        family=st.integers(0, 2),
        length=st.sampled_from([1, 15, 16, 17, 32, 47, 80, 100]),
        max_tokens=st.sampled_from([0, 1, 3, 20, 40]),
        choices=st.integers(1, 3),
        source=st.sampled_from([None, SOURCE]),
        sessions=st.sampled_from([{}, {b"s": 0}]),
        is_background=st.booleans(),
        root=st.sampled_from([ROOT, ROOT, b"o" * 16]),
        has_grammar=st.booleans(),
    )
    def submit(self, family, length, max_tokens, has_grammar, **rest):
        name = str(len(self.requests))
        self.requests[name] = make_submit(
            name, self.prompt(length, family), max_tokens * self.scale, **rest
        )
        matchers = [Matcher() for _ in range(rest["choices"] * has_grammar)]
        self.matchers += matchers
        assert self.scheduler.submit(self.requests[name], matchers)

    @rule(family=st.integers(0, 2), length=st.sampled_from([16, 96]))
    def prefetch(self, family, length):
        name = str(len(self.requests))
        self.requests[name] = make_submit(
            name, self.prompt(length, family), 0
        )  # it must generate nothing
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
            end = min(fetch.first + blocks, len(tokens) // 16)
            if end > fetch.first:
                self.engine.write(
                    fetch.blocks, fetch.first * 16, tokens[fetch.first * 16 : end * 16]
                )
                self.scheduler.fetched(name, end)
            self.deliver_checkpoint(self.requests[name], max(end, fetch.first))
            self.scheduler.end_fetch(name)

    def deliver_checkpoint(self, submit, blocks):
        pass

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
        held.update(block for copy in self.copies if not copy.is_state for block in copy.blocks)
        assert held == self.scheduler.pool._pins
        own = (s for s in sequences if s.state is not State.LOADING)
        assert all(
            held[block] == 1 for s in own for block in s.block_table[s.num_published_blocks :]
        )
        assert all(
            block in held for p in self.plans for span in p.spans for block in span.block_table
        )

    @invariant()
    def every_block_is_on_the_shard_of_its_position(self):
        tables = [s.block_table for s in self.scheduler._admitted]
        copies = [copy for copy in self.copies if not copy.is_state]
        tables += [table for copy in copies for table in (copy.blocks, copy.slots)]
        dcp = self.scheduler.pool.dcp
        assert all(block % dcp == i % dcp for table in tables for i, block in enumerate(table))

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
        assert (load.running, load.waiting, load.blocks_in_use, load.states_in_use) == (0, 0, 0, 0)
        assert not any(tier.in_use for tier in self.engine.state_offload.pools.values())
        assert not any(matcher.is_open for matcher in self.matchers)
        assert all(mask == output for mask, output in self.engine.masks)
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


class WithDraftModel(SchedulerMachine):
    options = Drafting.options | {"draft_model": draft_model(3), "tiered": True}


class WithDraftModelOverlapped(SchedulerMachine):
    max_plans, options = 2, WithDraftModel.options | Overlapping.options


class Spread(SchedulerMachine):
    """Three shards of three blocks. Short prompts fill the first, and the longest needs all."""

    options = MappingProxyType({"dcp": 3, "max_running": 12})


class SpreadWithEverything(SchedulerMachine):
    max_plans, options = (
        2,
        DraftingOverlapped.options | Spread.options | {"draft_model": draft_model(behind=0)},
    )


class Hybrid(SchedulerMachine):
    """A model with a state, in few slots. Prompts are longer, and some fork after 100 tokens."""

    options, scale = Drafting.options | {"slots": 5, "tiered": True}, 3

    def prompt(self, length, family):
        return (prompt(100, family // 2) + prompt(200, family))[: length * 2 + length // 50 * 25]

    def deliver_checkpoint(self, submit, blocks):
        states, end = self.scheduler.kv_cache.states, blocks // 4 * 64
        if end and (slots := states.take(1)):
            self.engine.states[slots[0]] = end - 1, submit.tokens[:end]
            states.publish(slots[0], submit.hashes[end // 16 - 1])
            states.unpin(slots)

    @invariant()
    def slots_are_pinned_by_their_users_alone(self):
        cache = self.scheduler.kv_cache
        held = Counter(slot for own in cache._running.values() for slot in (own.slot, own.source))
        spans = [span for plan in self.plans for span in plan.spans]
        held.update(slot for span in spans for slot in (span.slot, span.restores, span.saves))
        held.update(slot for copy in self.copies if copy.is_state for slot in copy.blocks)
        del held[0]
        assert held == cache.states._pins


class HybridWithEverything(Hybrid):
    max_plans = 2
    options = Hybrid.options | Spread.options | {"overlaps": True, "draft_model": draft_model(9)}


TestScheduler, TestOverlapping = SchedulerMachine.TestCase, Overlapping.TestCase
TestScheduler.settings = TestOverlapping.settings = settings(
    max_examples=300, stateful_step_count=40
)
TestDrafting, TestDraftingOverlapped = Drafting.TestCase, DraftingOverlapped.TestCase
TestDrafting.settings = TestDraftingOverlapped.settings = settings(
    max_examples=100, stateful_step_count=40
)
TestSpread, TestSpreadWithEverything = Spread.TestCase, SpreadWithEverything.TestCase
TestSpread.settings = TestSpreadWithEverything.settings = TestDrafting.settings
TestDraftModel, TestDraftModelOverlapped = (
    WithDraftModel.TestCase,
    WithDraftModelOverlapped.TestCase,
)
TestDraftModel.settings = TestDraftModelOverlapped.settings = TestDrafting.settings
TestHybrid, TestHybridWithEverything = Hybrid.TestCase, HybridWithEverything.TestCase
TestHybrid.settings = TestHybridWithEverything.settings = settings(
    max_examples=50, stateful_step_count=40
)
