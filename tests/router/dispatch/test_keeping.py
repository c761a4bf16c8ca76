"""The pauses that a router measures, and what it then tells workers to keep."""

from itertools import count

import pytest

from baton.hashing import block_hashes, root_hash
from baton.messages import Frame, Keep, KVEvents, Prefilled, Release, Started, Tokens
from baton.specs import Failover
from router.chat.replies.output_processor import OutputProcessor
from router.dispatch import keeping
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import ModelRouting, RequestState
from router.dispatch.token_log import TokenLog
from router.dispatch.warm_ups import WarmUps
from router.placement.cost import CostModel
from router.placement.returns import ReturnTimes
from tests.support.submits import make_submit, prompt
from tests.support.views import view


class Router:
    """A dispatcher with one worker, which answers at once."""

    def __init__(self, **settings):
        self.routing = ModelRouting("m", "", CostModel(**settings), Failover(), 8)
        self.dispatcher, self.worker = Dispatcher("r", [self.routing]), view("d")
        self.now, self.sent, self._names = 0.0, [], map(str, count())
        self.receive()

    def receive(self, *notices, **events):
        frame = Frame(list(notices), KVEvents(0, **events), self.worker.load)
        self.dispatcher.receive(self.worker, frame, self.now)

    def turn(self, tokens, account="a", session=None, calls_tool=True, cached=0, **fields):
        """Returns the `Keep` that follows the reply, if any."""
        name, sessions = next(self._names), {session: self.now} if session else {}
        submit = make_submit(name, tokens, 16, sessions=sessions, **fields)
        state = RequestState(
            submit=submit,
            log=TokenLog(submit, [OutputProcessor(lambda _: b"")]),
            routing=self.routing,
            account=account,
            groups=frozenset("g"),
            hashes={b"f": block_hashes(root_hash(b"f", account), tokens)},
            calls_tool=calls_tool,
        )
        self.dispatcher.start(state, self.now)
        self.worker.answered(name)
        self.receive(sessions=sessions)
        self.receive(Started(name, cached, 0), Tokens(name, 0, 0, [7] * 16, [], "stop"))
        self.dispatcher.close(name)
        self.sent = [command for _, command in self.dispatcher.take()[0]]
        return next((each for each in self.sent if isinstance(each, Keep)), None)

    def teach(self, come_back, **fields):
        """Ten sessions pause for 5 s. Returns how long an eleventh is then kept."""
        for seed in range(10):
            keep = self.turn(prompt(64, seed), session=b"%d" % seed, **fields)
            self.now += 5
            come_back(seed, keep)
        return self.kept_for(**fields)

    def extend(self, seed, _):
        self.turn(prompt(64, seed) + prompt(64, "result"))

    def kept_for(self, **fields):
        self.now += 1
        outlook = self.turn(prompt(64, self.now), **fields).outlook
        return round(outlook[-1][0]) if outlook else 0


def test_a_history_is_kept_for_the_pause_that_its_kind_of_reply_has_had():
    router = Router()
    assert router.teach(router.extend) == 6
    assert router.kept_for(calls_tool=False) == 0
    tokens = prompt(64, "new")
    keep = router.turn(tokens)
    assert keep.hashes == block_hashes(root_hash(b"f", "a"), tokens + [7] * 16)
    assert router.sent[0].expects_keep
    router.turn(tokens + prompt(40))
    assert Release(keep.anchor) in router.sent


def test_accounts_neither_share_nor_spoil_their_statistics(monkeypatch):
    monkeypatch.setattr(keeping, "_MAX_REPLIES", 60)
    router = Router()
    router.teach(router.extend)
    assert not any(router.kept_for(account="b") for _ in range(100))
    assert not router.sent[0].expects_keep
    assert router.kept_for() == 6
    assert len(router.dispatcher.keeping._by_anchor) <= 60


@pytest.mark.parametrize(("calls_tool", "seconds"), [(False, 6), (True, 0)])
def test_a_name_alone_ends_a_pause_unless_a_tool_is_running(calls_tool, seconds):
    router = Router()

    def rewritten(seed, _):
        router.turn(prompt(20, f"other {seed}"), session=b"%d" % seed)

    assert router.teach(rewritten, calls_tool=calls_tool) == seconds


def test_workers_reveal_the_turns_that_other_routers_place():
    def by_name(seed, _):
        router.receive(sessions={b"%d" % seed: router.now})

    def by_anchor(_, keep):
        router.receive(returned={keep.anchor: "elsewhere"})

    def old_news(seed, _):
        router.receive(sessions={b"%d" % seed: router.now - 5})

    for come_back, seconds in (by_name, 6), (by_anchor, 6), (old_news, 0):
        router = Router()
        assert router.teach(come_back, calls_tool=False) == seconds


@pytest.mark.parametrize(("session", "question"), [(b"reader", 64), (None, 8)])
def test_another_reader_of_a_document_is_no_return(session, question):
    router = Router()

    def read(seed, _):
        assert not router.turn(prompt(48, seed) + prompt(8), session=session, cached=48)
        router.turn(prompt(64, seed) + prompt(question, "question"), session=session)

    assert router.teach(read) == 0


def test_a_kind_of_reply_that_is_not_kept_is_still_promoted():
    router = Router()
    router.teach(router.extend)
    named = router.turn(prompt(64, "named"), session=b"s", calls_tool=False)
    assert (router.sent[0].expects_keep, named.outlook, len(named.hashes)) == (True, [], 5)
    assert not router.turn(prompt(64, "unnamed"), calls_tool=False).hashes


def test_a_warm_up_is_kept_in_place_of_its_reply_for_the_rest_of_the_pause():
    router = Router()
    router.teach(router.extend)
    first = router.turn(prompt(64, "with reasoning"))
    name, tokens = f"{router.sent[0].request}/warm-up", prompt(320, "without")
    warm_up = make_submit(name, tokens, 0, root=root_hash(b"f", "a"))
    warm_ups = WarmUps(router.dispatcher)
    warm_ups.start(router.routing, router.worker, warm_up, router.now)
    assert router.dispatcher.take()[0] == [("d", warm_up)]  # it may start from what is kept
    warm_ups.receive(Frame([Prefilled(name)], None, router.worker.load), router.now + 2)
    (_, release), (_, keep) = router.dispatcher.take()[0]
    assert (release, keep.hashes) == (Release(first.anchor), warm_up.hashes)
    assert keep.outlook[-1][0] == pytest.approx(first.outlook[-1][0] - 2)
    router.turn(tokens + prompt(40))
    assert Release(keep.anchor) in router.sent


def test_nothing_is_kept_for_batch_items_or_in_the_ablation():
    assert not Router().turn(prompt(64), is_background=True)
    assert not Router(keeps=False).turn(prompt(64))


def outlook_after(pauses):
    """None stands for a session that never returns."""
    times = ReturnTimes()
    for seconds in pauses:
        pause = times.begin(0)
        if seconds:
            times.end(pause, seconds)
    return times.outlook(10_000)


def test_sessions_that_never_return_count_against_keeping():
    often, seldom = outlook_after([5] * 9 + [None]), outlook_after([5] * 5 + [None] * 5)
    assert often[0][1] > 1.5 * seldom[0][1]
    assert not outlook_after([5] + [None] * 9)


def test_the_rate_rises_towards_a_steady_pause_and_falls_along_a_heavy_tail():
    steady = [rate for _, rate in outlook_after([30] * 20)]
    assert steady == sorted(set(steady))
    heavy = dict(outlook_after([1] * 16 + [10] * 4 + [100] * 2))
    assert heavy[1] > heavy[8] > heavy[64]
