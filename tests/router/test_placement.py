from baton.hashing import block_hashes
from baton.messages import KVEvents, Load, Peer, WorkerInfo
from router.placement.affinity import Sessions
from router.placement.cost import Demand, place
from router.placement.view import WorkerView
from tests.support.orders import ROOT, prompt

HASHES = block_hashes(ROOT, prompt(2000))


def worker(name, holds=0, blocks=1000, fingerprint=b"f", rate=2e-3, **load):
    info = WorkerInfo(
        peer=Peer(name, "", ""),
        model="m",
        group="g",
        role="prefill" if name.startswith("p") else "decode",
        pid=0,
        shard_pids=[0],
        kernels="",
        fingerprint=fingerprint,
        block_bytes=360 << 10,
        blocks_total=blocks,
        max_running=64,
        short_tail=128,
    )
    return WorkerView(
        info, Load(token_seconds=rate, step_seconds=0.01, **load), set(HASHES[:holds])
    )


def placed(*workers, tokens=2000, home=None):
    found = place(Demand(tokens, {b"f": HASHES, b"g": HASHES}, home), workers)
    return found and (found.decode.id, found.prefill and found.prefill.id)


def test_a_long_cold_prompt_goes_to_prefill_even_when_idle():
    assert placed(worker("d"), worker("p")) == ("d", "p")
    assert placed(worker("d"), worker("p", rate=6e-3)) == ("d", "p")


def test_a_short_prompt_or_tail_stays_on_the_decode_worker():
    assert placed(worker("d"), worker("p"), tokens=100) == ("d", None)
    assert placed(worker("d", holds=120), worker("p", holds=124)) == ("d", None)


def test_a_prefill_worker_that_is_swamped_too_small_or_different_is_passed_over():
    for unfit in ({"queued_tokens": 100_000}, {"blocks": 50}, {"fingerprint": b"g"}):
        assert placed(worker("d"), worker("p", **unfit)) == ("d", None)


def test_the_prefix_wins_then_the_load():
    assert placed(worker("d1"), worker("d2", holds=100, running=3)) == ("d2", None)
    assert placed(worker("d1", running=1), worker("d2"), tokens=50) == ("d2", None)
    assert placed(worker("d"), worker("p1"), worker("p2", holds=60)) == ("d", "p2")


def test_affinity_is_a_term_and_not_a_rule():
    assert placed(worker("d1"), worker("d2", running=1), tokens=50, home="d2")[0] == "d2"
    assert placed(worker("d1"), worker("d2", running=40), tokens=50, home="d2")[0] == "d1"


def test_requests_on_their_way_count_as_load():
    first = worker("d1")
    first.unanswered["r"] = 50
    assert placed(first, worker("d2"), tokens=50)[0] == "d2"


def test_a_gap_in_events_empties_the_index_until_the_next_snapshot():
    view = worker("d")
    assert view.follow(KVEvents(4, [b"a", b"b"], snapshot=True))
    assert view.follow(KVEvents(5, [b"c"], [b"a"]))
    assert view.hashes == {b"b", b"c"}
    assert not view.follow(KVEvents(7, [b"d"]))
    assert view.follow(KVEvents(8, [b"e"]))
    assert view.hashes == set()
    view.follow(KVEvents(8, [b"e"], snapshot=True))
    assert view.hashes == {b"e"}


def test_only_recent_sessions_are_remembered():
    sessions = Sessions(limit=2)
    for name in "abac":
        sessions.settle(name, f"worker {name}")
    assert [sessions.home(name) for name in "abc"] == ["worker a", None, "worker c"]
