"""Which paused sessions a worker keeps, and which it gives up first."""

from baton.blocks import BLOCK_TOKENS
from baton.messages import Keep, NextTurn, Release, Resync
from baton.rates import Rates
from bench.simulator.clock import Clock
from bench.simulator.exchange import Site
from bench.simulator.network import Network
from bench.simulator.profiles import PROFILES
from bench.simulator.runners import Exact
from bench.simulator.worker import Worker as SimulatedWorker
from engine.scheduler import retention
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.offload import OffloadManager
from engine.scheduler.retention import Retention
from tests.engine.scheduler.test_block_pool import named, use
from tests.support.submits import ROOT, make_submit, prompt

STEADY = [(10.0, 0.1), (20.0, 0.5)]  # a tool that takes 10 to 20 s
FADING = [(10.0, 0.5), (20.0, 0.1)]


def manager(size, host=0):
    tiers = {"host": BlockPool(host)} if host else {}
    return OffloadManager(BlockPool(size), tiers, Calibration(Rates()))


class Worker:
    def __init__(self, size, host=0, states=None):
        self.now, blocks = 0, manager(size, host)
        self.pool, self.pools = blocks.pool, [blocks.pool, *blocks.pools.values()]
        self.retention = Retention(blocks, states, lambda: self.now)

    def ask(self, name, owner=b"a"):
        submit = make_submit(name, [], owner=owner)
        submit.hashes = named(name, 4)
        return self.retention.claim(submit)

    def serve(self, name, outlook=(), owner=b"a"):
        self.ask(name, owner)
        hashes = named(name, 4)
        for pool in self.pools:
            use(pool, hashes)
        kept = hashes if outlook else []
        self.retention.keep(Keep(hashes[2], owner, kept, 4 * BLOCK_TOKENS, list(outlook)))

    def held(self, names, tier=0):
        return [self.pools[tier].count_cached(named(name, 4)) for name in names]


def test_a_full_pool_gives_up_whole_sessions_and_not_the_one_due_next():
    for outlook, left in (STEADY, [4, 2, 0]), (FADING, [0, 4, 2]):
        worker = Worker(12)
        for name, worker.now in zip("abc", (0, 8, 9), strict=True):
            worker.serve(name, outlook)
        worker.now = 11
        assert worker.pool.take(6)
        assert worker.held("abc") == left


def test_a_session_is_kept_until_its_time_has_passed():
    worker = Worker(8)
    worker.serve("a", STEADY)
    for worker.now, left in (19, 4), (20, 0):
        worker.retention.advance(lambda _: True)
        worker.serve(f"first at {worker.now}")
        worker.serve(f"second at {worker.now}")
        assert worker.held("a") == [left]


def test_another_reader_of_a_document_is_not_the_next_turn():
    worker, hashes = Worker(12), make_submit("first", prompt(64)).hashes
    worker.retention.keep(
        Keep(hashes[2], ROOT, hashes, 64, STEADY, NextTurn(frozenset([b"s"]), 80))
    )
    assert not worker.retention.claim(make_submit("other", prompt(96), sessions={b"t": 0}))
    assert not worker.retention.claim(make_submit("short", prompt(70)))
    assert worker.retention.claim(make_submit("next", prompt(70), sessions={b"s": 0}))


def test_a_history_without_an_outlook_is_promoted():
    worker = Worker(8)
    use(worker.pool, hashes := named("a", 4))
    worker.retention.keep(Keep(hashes[2], b"a", hashes, 64, []))
    for name in "bcd":
        worker.serve(name)
    assert (worker.held("a"), worker.pool.num_kept) == ([4], 0)


def test_the_half_counts_only_idle_blocks_and_only_when_room_is_needed():
    worker = Worker(16)
    worker.ask("x", owner=b"other")
    for name in "abc":
        worker.serve(name, STEADY)
    worker.retention.keep(Keep(b"absent", b"a", named("absent", 9), 64, STEADY))
    worker.retention.advance(lambda _: True)
    worker.serve("x", owner=b"other")
    assert worker.pool.num_kept == 21
    worker.pool.pin(worker.pool.match(named("b", 4)) + worker.pool.match(named("c", 4)))
    worker.serve("y", owner=b"other")
    assert (worker.pool.num_kept, worker.held("ax")) == (21, [4, 0])


def test_giving_up_many_sessions_ranks_them_once(monkeypatch):
    worker, ranked = Worker(400), []
    for name in range(100):
        worker.serve(f"{name}:", STEADY)
    monkeypatch.setattr(retention._Absence, "worth", lambda *_: ranked.append(1) or 1)
    assert worker.pool.take(200)
    assert (worker.pool.num_kept, len(ranked)) == (200, 100)


def test_a_turn_that_waits_for_admission_keeps_its_history_until_it_has_pinned_it():
    worker = Worker(8)
    worker.serve("a", FADING)
    worker.now = 30
    worker.serve("b", FADING)
    assert worker.ask("a") == [named("a", 4)[2]]
    worker.retention.advance(lambda _: True)
    worker.pool.take(4)
    assert worker.held("ab") == [4, 0]
    worker.retention.advance(lambda _: False)
    assert not worker.pool.num_kept


def test_a_tier_keeps_what_the_pool_has_given_up():
    worker = Worker(4, host=8)
    worker.serve("a", STEADY)
    for name in "bcd":
        worker.serve(name)
    assert (worker.held("a"), worker.held("acd", tier=1)) == ([0], [4, 0, 4])


def test_only_the_checkpoints_that_the_next_turn_may_use_are_kept():
    states, hashes = manager(5), named("a", 18)
    worker = Worker(32, states=states)
    for checkpoint in hashes[3::4]:
        use(states.pool, [checkpoint])
    worker.retention.keep(Keep(hashes[7], b"a", hashes, 150, STEADY))
    for other in named("other", 9):
        use(states.pool, [other])
    assert [each in states.pool for each in hashes[3::4]] == [False, True, False, True]


def test_an_account_keeps_at_most_half_of_a_pool_that_others_use():
    worker = Worker(16)
    for name in "abcd":
        worker.serve(name, STEADY)
    assert worker.pool.num_kept == 16
    worker.ask("x", owner=b"other")
    worker.retention.advance(lambda _: True)
    for name in "xy":
        worker.serve(name, owner=b"other")
    assert worker.held("abcdxy") == [4, 4, 0, 0, 4, 4]


def test_an_account_with_quick_tools_cannot_push_out_one_that_keeps_less():
    worker = Worker(16)
    worker.serve("x", [(100.0, 0.001)], owner=b"other")
    for name in "ab":
        worker.serve(name, FADING)
    worker.pool.take(8)
    assert worker.held("xab") == [4, 4, 0]


def test_a_worker_obeys_keep_and_release_and_reports_the_next_turn():
    class Link(list):
        send, __hash__ = list.append, object.__hash__

    site = Site(PROFILES["smollm-cpu"], Network(Clock(), 0))
    worker, link = SimulatedWorker("d", "decode", site, Exact()), Link()
    first, second = make_submit("first", prompt(64)), make_submit("second", prompt(96))
    keep = Keep(first.hashes[2], ROOT, first.hashes, 64, STEADY)
    for command, kept in (Resync(), 0), (keep, 4), (Release(keep.anchor), 0), (keep, 4):
        worker.handle(link, command)
        assert worker.scheduler.pool.num_kept == kept
    worker.handle(link, second)
    site.network.clock.run(5)
    returned = [frame.events.returned for frame in link if frame.events and frame.events.returned]
    assert (returned, worker.scheduler.pool.num_kept) == ([{keep.anchor: "second"}], 0)
