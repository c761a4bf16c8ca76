import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from baton.deadlines import PromptQueue, QueuedPrompt
from baton.hashing import block_hashes, promised_hashes
from baton.messages import Changes, Image, KVEvents, Prefetch
from baton.rates import Rates, pairs
from baton.specs import Targets
from router.placement.affinity import Sessions
from router.placement.cost import TERMS, CostModel
from router.placement.plans import Placement, PlacementRequest, PrefixSource
from router.placement.prefix import PrefixMatcher
from router.placement.traffic import Traffic
from tests.support.submits import ROOT, make_submit, prompt
from tests.support.views import view

HASHES = block_hashes(ROOT, prompt(2000))


def best(*workers, tokens=2000, home=None, now=0, **targets):
    request = PlacementRequest(tokens, {b"f": HASHES, b"g": HASHES}, home)
    return CostModel(Targets(**targets)).estimates(request, workers, now)[0].placement


def placed(*workers, **options):
    """The decode worker, the prefill worker, and the peer that a prefix is fetched from."""
    found = best(*workers, **options)
    holder = found.prefix.holder
    return found.decode.id, found.prefill and found.prefill.id, holder and holder.worker.id


def test_a_long_cold_prompt_goes_to_prefill_even_when_idle():
    assert placed(view("d"), view("p")) == ("d", "p", None)
    assert placed(view("d"), view("p", rates={"seconds_per_token": 4e-3})) == ("d", "p", None)


def test_a_short_prompt_or_tail_stays_on_the_decode_worker():
    assert placed(view("d"), view("p"), tokens=60) == ("d", None, None)
    assert placed(view("d", HASHES[:122]), view("p", HASHES[:122])) == ("d", None, None)


def test_a_short_tail_goes_to_a_prefill_worker_if_its_context_makes_it_slow():
    def tail_on(context):
        hashes = block_hashes(ROOT, prompt(context))
        workers = view("d", hashes, decodes=2), view("p", hashes)
        request = PlacementRequest(context + 48, {b"f": hashes})
        return [each.placement.prefill for each in CostModel().estimates(request, workers, 0)]

    assert tail_on(160) == [None]
    assert tail_on(6000)[0].id == "p"


def test_a_slow_tail_beside_streams_takes_as_long_in_the_queue_as_when_it_was_placed():
    def ttft(tokens, hashes, **queued):
        workers = [view("d", hashes, decodes=2, **queued)]
        return CostModel().estimates(PlacementRequest(tokens, {b"f": hashes}), workers, 0)[0].ttft

    alone = ttft(6000 + 1000, block_hashes(ROOT, prompt(6000)))
    behind = ttft(1, [], queued_tokens=1000, queued_pairs=pairs(6000, 7000))
    assert behind == pytest.approx(alone, rel=0.02)


def test_a_prompt_is_charged_for_the_streams_of_all_workers_that_step_with_its_own():
    def interference(lockstep):
        workers = view("d1", lockstep=lockstep), view("d2", lockstep=lockstep, decodes=12)
        found = CostModel().estimates(PlacementRequest(2000, {b"f": HASHES}), workers, 0)
        return {each.placement.decode.id: each.terms[TERMS.index("interference")] for each in found}

    alone, together = interference(""), interference("replica")
    assert alone["d1"] < alone["d2"] / 3
    assert together["d1"] > alone["d2"] * 0.75


def test_a_worker_in_lockstep_is_as_slow_as_its_busiest_peer():
    def chosen(lockstep):
        replica = view("d1", lockstep=lockstep), view("d2", lockstep=lockstep, decodes=30)
        return placed(*replica, view("d3", decodes=2), tokens=20)[0]

    assert (chosen(""), chosen("replica")) == ("d1", "d3")


def test_a_prefill_worker_that_is_overloaded_too_small_or_different_is_passed_over():
    for unfit in ({"queued_tokens": 100_000}, {"blocks": 50}, {"fingerprint": b"g"}):
        assert placed(view("d"), view("p", **unfit)) == ("d", None, None)


def test_a_worker_that_was_measured_in_a_bad_moment_is_tried_again():
    workers = view("d"), view("p", rates={"seconds_per_token": 0.1})
    assert (placed(*workers)[1], placed(*workers, now=31)[1]) == (None, "p")


def test_the_load_decides_where_a_prefix_can_be_fetched_and_the_prefix_where_not():
    holder = view("d2", HASHES[:120], decodes=3)
    assert placed(view("d1"), holder) == ("d1", None, "d2")
    assert placed(view("d1", rates={"seconds_per_peer_block": 1}), holder) == ("d2", None, None)
    assert placed(view("d1", decodes=1), view("d2"), tokens=50)[0] == "d2"
    assert placed(view("d"), view("p1"), view("p2", HASHES[:60])) == ("d", "p2", None)


@pytest.mark.parametrize("reads", [{}, {"seconds_per_read": 5, "seconds_per_peer_block": 1}])
def test_a_history_is_pulled_from_whoever_has_most_of_it_however_slow_anyone_seems(reads):
    slow = view("d1", HASHES[:80], rates={"seconds_per_token": 1e-2})
    workers = slow, view("d2", HASHES[:100]), view("d3", rates=reads), view("p", rates=reads)
    for plan in CostModel().estimates(PlacementRequest(2000, {b"f": HASHES}), workers, 0):
        assert plan.placement.prefix.blocks == 100


def test_a_history_is_pulled_even_if_a_longer_prefix_is_promised_too_late():
    promising = view("p1", queued_tokens=10**6)
    promising.promised.update(promised_hashes(make_submit("r", prompt(2000)), 0))
    assert placed(view("d", HASHES[:70]), promising, view("p2")) == ("d", "p2", "d")


def test_a_prompt_goes_where_it_makes_no_other_late():
    def queued(name, limit):
        queue = PromptQueue([QueuedPrompt(2, limit, limit, b"")])
        return view(name, queued_tokens=1000, queued_prompts=1, queue=queue)

    workers = view("d", decodes=10), queued("p1", 3), queued("p2", 60)
    found = CostModel().estimates(PlacementRequest(400, {b"f": HASHES}), workers, 0)[0]
    assert (found.placement.prefill.id, found.is_late) == ("p2", False)
    assert found.ttft < 2, "it passes the prompt that can wait"


def test_prefill_reads_a_sessions_history_from_its_decode_worker():
    found = best(view("d", HASHES[:60]), view("p"))
    (prefill, first), (decode, second) = found.commands(make_submit("r", prompt(2000)))
    assert (prefill.id, first.source.id, first.found_blocks, first.promise) == ("p", "d", 60, None)
    assert (decode.id, second.source.id, second.found_blocks) == ("d", "p", 125)
    assert (second.promise, first.max_tokens, len(first.tokens)) == ("r", 0, 2000)


@pytest.mark.parametrize(("start", "is_sent"), [(95, True), (96, False)])
def test_the_prefill_worker_gets_the_images_that_start_in_its_tokens(start, is_sent):
    images = [Image(at, 4, b"digest", 1, 1, b"rgb") for at in (3, start)]
    plan = Placement(view("d"), PrefixSource(view("p"), 0))
    submit = make_submit("r", prompt(100), images=images)
    sent = {worker.id: command.images for worker, command in plan.commands(submit)}
    assert sent == {"p": images[: 1 + is_sent], "d": images}


def test_a_holder_is_asked_to_load_what_it_has_only_in_a_tier():
    found = best(view("d", tiers={"disk": HASHES[:60]}), view("p"))
    (holder, prefetch), (_, first), _ = found.commands(make_submit("r", prompt(2000)))
    assert (holder.id, prefetch.hashes, type(prefetch)) == ("d", HASHES[:60], Prefetch)
    assert first.promise == prefetch.request != "r"


def test_a_tier_counts_only_where_loading_beats_computing():
    for seconds, blocks in ((1e-3, 60), (1, 0)):
        worker = view("d", tiers={"disk": HASHES[:60]}, rates={"seconds_per_disk_block": seconds})
        assert best(worker).prefix.blocks == blocks


@pytest.mark.parametrize(("target", "worker"), [(0.02, "d2"), (0.05, "d1"), (None, "d1")])
def test_streams_are_packed_only_where_a_worker_has_time_for_few(target, worker):
    workers = view("d1", HASHES), view("d2", HASHES, decodes=1)
    assert placed(*workers, tokens=1985, inter_token=target)[0] == worker


@pytest.mark.parametrize(("target", "is_late"), [(0.013, True), (0.015, False), (0.011, False)])
def test_a_context_that_alone_misses_an_itl_target_which_others_meet_is_late(target, is_late):
    request = PlacementRequest(2000, {b"f": HASHES})
    (plan,) = CostModel(Targets(inter_token=target)).estimates(request, [view("d", HASHES)], 0)
    assert plan.is_late == is_late


def test_a_context_is_not_late_if_drafts_let_a_decode_worker_meet_the_itl_target():
    workers = view("p", HASHES), view("d", HASHES, draft_speedup=2.5)
    request = PlacementRequest(2000, {b"f": HASHES})
    assert not CostModel(Targets(inter_token=0.013)).estimates(request, workers, 0)[0].is_late


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_stream_is_never_packed_where_it_does_not_fit(is_resumed):
    rates = {"seconds_per_decode": 1e-4, "seconds_per_context_token": 1e-7}
    busy = view("d2", HASHES, rates=rates, decodes=1, context_tokens=2000)
    request = PlacementRequest(2000, {b"f": HASHES}, is_resumed=is_resumed)
    workers = view("d1", HASHES, rates=rates), busy
    plans = CostModel(Targets(inter_token=0.0105)).estimates(request, workers, 0)
    assert [(plan.placement.decode.id, plan.fits) for plan in plans] == [
        ("d1", True),
        ("d2", False),
    ]


def test_a_replica_is_not_crowded_while_most_of_its_workers_are_idle():
    workers = [view(f"d{n}", lockstep="r", decodes=18 * (n == 0)) for n in range(8)]
    costs, request = (
        CostModel(Targets(inter_token=0.05)),
        PlacementRequest(20, {b"f": []}, waited=9),
    )
    assert [(p.is_late, p.is_crowded) for p in costs.estimates(request, workers, 0)] == [(1, 0)] * 8


def test_pending_requests_all_count_among_few_streams_and_not_among_many():
    traffic = Traffic(output_tokens=400)
    traffic.tick(4)

    def counted(streams):
        load = view("d", decodes=2 * streams, pending=streams).load
        return traffic.streams(replace(load, rates=Rates(seconds_per_step=0.01)))[0] / streams

    assert counted(1) == 2
    assert 1.7 < counted(100) < 1.8


def test_affinity_is_a_term_and_not_a_rule():
    assert placed(view("d1"), view("d2", decodes=1), tokens=50, home="d2")[0] == "d2"
    assert placed(view("d1"), view("d2", decodes=40), tokens=50, home="d2")[0] == "d1"


def test_the_targets_decide_between_waiting_and_disturbing_decodes():
    workers = view("d", decodes=4), view("p", queued_tokens=3000)
    assert placed(*workers, tokens=400, ttft=1, inter_token=1)[1] is None
    assert placed(*workers, tokens=400, ttft=60, inter_token=0.02)[1] == "p"


def test_a_burst_sees_its_own_load_and_the_blocks_that_it_has_asked_for():
    workers = view("d1"), view("d2"), view("p1"), view("p2")
    for worker, own in best(*workers).commands(make_submit("first", prompt(2000))):
        worker.sent(own)
    assert best(*workers).prefix.blocks == 124
    assert placed(*workers, tokens=20)[0] == "d2"
    for worker in workers:
        worker.answered("first")
    assert not any(worker.promised or worker.expected().running for worker in workers)


@given(st.integers(0, 125), st.integers(0, 125), st.integers(0, 125))
def test_a_matcher_finds_the_end_of_the_cached_or_promised_prefix(blocks, held, promised):
    matcher, found = PrefixMatcher(HASHES, blocks), min(blocks, held)
    for count in (promised, held, held):  # an answer must not depend on the one before
        assert matcher.match(set(HASHES[:count])) == min(blocks, count)
    expected = max(found, min(blocks, promised) // 4 * 4)
    submit = replace(make_submit("r", []), hashes=HASHES[:promised])
    assert matcher.match_promised(set(promised_hashes(submit, held)), found) == expected
    background = promised_hashes(replace(submit, is_background=True), held)
    assert matcher.match_promised(set(background), found) == found, "not for interactive use"


@pytest.mark.parametrize("tier", ["device", "disk"])
def test_a_gap_in_events_empties_the_index_until_the_next_snapshot(tier):
    def events(number, stored, evicted=(), **rest):
        return KVEvents(number, {tier: Changes(stored, evicted)}, **rest)

    worker = view("d")
    assert worker.apply_events(events(4, [b"a", b"b"], promised={"r": [b"x"]}, snapshot=True))
    assert worker.apply_events(events(5, [b"c"], [b"a"]))
    assert (worker.cached[tier], set(worker.promised)) == ({b"b", b"c"}, {b"x"})
    assert not worker.apply_events(events(7, [b"d"]))
    assert worker.apply_events(events(8, [b"e"]))
    assert not (worker.cached.get(tier) or worker.promised)
    worker.apply_events(events(8, [b"e"], snapshot=True))
    assert worker.cached[tier] == {b"e"}


def test_only_recent_sessions_are_remembered():
    sessions = Sessions(limit=2)
    for time, name in enumerate("abac"):
        sessions.settle({name.encode(): time}, f"worker {name}")
    sessions.settle({b"c": 1}, "the worker that it had left")
    assert [sessions.home(name) for name in (b"a", b"b", b"c")] == ["worker a", None, "worker c"]
    assert sessions.home(None, b"b", b"c") == "worker c"
