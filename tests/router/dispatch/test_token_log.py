from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.messages import Abort, Accepted, Frame, Logprobs, Refused, Started, Tokens
from baton.specs import Failover
from router.chat.detokenizer import Detokenizer
from router.chat.replies.output_processor import OutputProcessor
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import ModelRouting, RequestState
from router.dispatch.token_log import TokenLog
from router.placement.cost import CostModel
from router.placement.pins import Pin
from tests.support.submits import make_submit, prompt
from tests.support.views import view


class Running:
    """A request that a dispatcher has placed on decode worker "d" and prefill worker "p"."""

    def __init__(self, stops=(), piece=lambda token: bytes([token])):
        submit, routing = (
            make_submit("r", prompt(100)),
            ModelRouting("m", "", CostModel(), Failover(), 1),
        )
        self.log = TokenLog(submit, [OutputProcessor(piece, Detokenizer(stops))])
        where = {"routing": routing, "groups": frozenset({"g"}), "pin": Pin("d", "p")}
        self.state = RequestState(submit=submit, log=self.log, account="", **where)
        self.dispatcher = Dispatcher("router", [routing])
        self.dispatcher.workers = {name: view(name) for name in "dp"}
        self.dispatcher.start(self.state, 0)
        self.dispatcher.take()

    def receive(self, name, notice):
        worker = self.dispatcher.workers[name]
        self.dispatcher.receive(worker, Frame([notice], None, worker.load), 0)


def feed(run, tokens, finish="length"):
    """One token at a time; returns the texts that were sent."""
    sent = []
    for position, token in enumerate(tokens):
        last = position == len(tokens) - 1
        run.receive("d", Tokens("r", 0, position, [token], [], finish if last else None))
        sent += [delta.text for delta in run.log.take_deltas()]
    return sent


def test_characters_split_at_any_offset_arrive_whole():
    text = "a漢字🙂é👩‍🔬z"
    data = text.encode()
    for first in range(len(data)):
        for second in range(first, len(data)):
            pieces = [data[a:b] for a, b in pairwise([0, first, second, len(data)])]
            assert "".join(feed(Running(piece=pieces.__getitem__), [0, 1, 2])) == text


def test_no_part_of_a_stop_string_is_sent_and_usage_ends_with_it():
    run = Running(["END"])
    assert feed(run, b"hiENDmore") == ["h", "i", "", "", ""]
    assert run.state.usage.completion_tokens == 5
    assert run.dispatcher.take()[0] == [("d", Abort("r", 0))]


def test_held_text_is_released_when_the_match_fails_or_the_output_ends():
    assert feed(Running(["END"]), b"ENxEN") == ["", "", "ENx", "", "EN"]


@given(
    st.lists(st.text("abé", max_size=4), min_size=1, max_size=8),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_the_output_ends_before_the_first_stop_however_it_is_cut(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if matched := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, matched))]
            break
    run = Running(stops, lambda token: pieces[token].encode())
    assert "".join(feed(run, range(len(pieces)))) == expected


def test_the_end_of_sequence_token_is_counted_but_not_shown():
    run = Running()
    assert ("".join(feed(run, b"ok!", "stop")), run.state.usage.completion_tokens) == ("ok", 3)


def test_stale_frames_are_dropped():
    run = Running()
    for attempt, position in [("r.1", 0), ("r", 1), ("r", 0), ("r", 0)]:
        run.receive("d", Tokens(attempt, 0, position, [65], [], None))
    assert [delta.text for delta in run.log.take_deltas()] == ["A"]


@pytest.mark.parametrize(
    ("on_prefill", "on_decode", "fetched", "expected"),
    [(0, 0, 96, 0), (96, 96, 0, 96), (64, 32, 96, 64), (16, 32, 96, 32), (96, 0, 0, 0)],
)
def test_cached_tokens_are_those_that_no_worker_computed(on_prefill, on_decode, fetched, expected):
    run = Running()
    run.receive("p", Accepted("r", on_prefill))
    run.receive("d", Started("r", on_decode, fetched))
    assert run.state.usage.cached_tokens == expected


def test_a_refusal_or_a_lost_decode_worker_releases_the_prefill_worker():
    refused, lost = Running(), Running()
    refused.receive("d", Refused("r", "busy"))
    lost.dispatcher.lose(lost.dispatcher.workers["d"], 0)
    for run in (refused, lost):
        assert not run.state.attempt.is_running
        assert ("p", Abort("r")) in run.dispatcher.take()[0]


def test_log_probabilities_do_not_give_a_stop_string_away():
    run, tokens = Running(["éND"]), list("aéNbéND".encode())
    run.receive("d", Tokens("r", 0, 0, tokens, [Logprobs(-1, [])] * len(tokens), None))
    (delta,) = run.log.take_deltas()
    assert bytes(token for token, _ in delta.logprobs).decode() == delta.text == "aéNb"
