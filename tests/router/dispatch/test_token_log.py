from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton.messages import Abort, Accepted, Image, Logprobs, Refused, Started, Tokens
from router.chat.replies.reader import Reader
from router.chat.text import TextStream
from router.dispatch.token_log import TokenLog
from router.placement.plans import Placement, Supply
from tests.support.orders import order, prompt
from tests.support.views import view


def remote(submit, reader):
    orders = Placement(view("d"), Supply(view("p"), 0)).orders(submit)
    life = TokenLog(submit, [reader])
    life.begin([(worker.id, own) for worker, own in orders], "p", 0)
    return life


def lifecycle(stops=(), piece=lambda token: bytes([token])):
    reader = Reader(piece, TextStream(stops))
    made = remote(order("r", prompt(100)), reader)
    made.commands.clear()
    return made


def feed(life, tokens, finish="length"):
    """One token at a time; returns the texts that were sent."""
    sent = []
    for position, token in enumerate(tokens):
        last = position == len(tokens) - 1
        life.receive("d", Tokens("r", 0, position, [token], [], finish if last else None))
        sent += [delta.text for delta in life.take_deltas()]
    return sent


def test_row_23_characters_split_at_any_offset_arrive_whole():
    text = "a漢字🙂é👩‍🔬z"
    data = text.encode()
    for first in range(len(data)):
        for second in range(first, len(data)):
            pieces = [data[a:b] for a, b in pairwise([0, first, second, len(data)])]
            assert "".join(feed(lifecycle(piece=pieces.__getitem__), [0, 1, 2])) == text


def test_row_24_no_part_of_a_stop_string_is_sent_and_usage_ends_with_it():
    life = lifecycle(["END"])
    assert feed(life, b"hiENDmore") == ["h", "i", "", "", ""]
    assert (life.usage.completion_tokens, life.commands) == (5, [("d", Abort("r", 0))])


def test_row_24_held_text_is_released_when_the_match_fails_or_the_output_ends():
    assert feed(lifecycle(["END"]), b"ENxEN") == ["", "", "ENx", "", "EN"]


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
    life = lifecycle(stops, lambda token: pieces[token].encode())
    assert "".join(feed(life, range(len(pieces)))) == expected


def test_the_end_of_sequence_token_is_counted_but_not_shown():
    life = lifecycle()
    assert ("".join(feed(life, b"ok!", "stop")), life.usage.completion_tokens) == ("ok", 3)


def test_stale_frames_are_dropped():
    life = lifecycle()
    for attempt, position in [("r.1", 0), ("r", 1), ("r", 0), ("r", 0)]:
        life.receive("d", Tokens(attempt, 0, position, [65], [], None))
    assert [delta.text for delta in life.take_deltas()] == ["A"]


@pytest.mark.parametrize(
    ("on_prefill", "on_decode", "fetched", "expected"),
    [(0, 0, 96, 0), (96, 96, 0, 96), (64, 32, 96, 64), (16, 32, 96, 32), (96, 0, 0, 0)],
)
def test_row_14_cached_tokens_are_those_nobody_computed(on_prefill, on_decode, fetched, expected):
    life = lifecycle()
    life.receive("p", Accepted("r", on_prefill))
    life.receive("d", Started("r", on_decode, fetched))
    assert life.usage.cached_tokens == expected


def test_row_2_a_refusal_or_a_lost_decode_worker_releases_the_prefill_worker():
    for fail in (lambda life: life.receive("d", Refused("r", "busy")), TokenLog.leave):
        life = lifecycle()
        fail(life)
        assert not life.is_placed
        assert ("p", Abort("r")) in life.commands


def test_row_24_log_probabilities_do_not_give_a_stop_string_away():
    life, tokens = lifecycle(["éND"]), list("aéNbéND".encode())
    life.receive("d", Tokens("r", 0, 0, tokens, [Logprobs(-1, [])] * len(tokens), None))
    (delta,) = life.take_deltas()
    assert bytes(token for token, _ in delta.logprobs).decode() == delta.text == "aéNb"


@pytest.mark.parametrize(("start", "is_sent"), [(95, True), (96, False)])
def test_the_prefill_worker_gets_the_images_that_start_in_its_tokens(start, is_sent):
    images = [Image(at, 4, b"digest", 1, 1, b"rgb") for at in (3, start)]
    submit = order("r", prompt(100), images=images)
    life = remote(submit, Reader(bytes))
    sent = {worker: command.images for worker, command in life.commands}
    assert sent == {"p": images[: 1 + is_sent], "d": images}
