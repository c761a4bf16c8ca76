"""The events of a response, from deltas that arrive in ways that a test cluster cannot force."""

import json
from types import SimpleNamespace

import pytest
from msgspec import to_builtins

from baton.messages import Logprobs
from router.api.http.parsing import parse
from router.api.responses.bodies import ResponsesBody
from router.api.responses.replies import ResponseReply
from router.errors import Problem, RequestError
from router.request import Call, Delta, Usage

USAGE = Usage(1, 0, 1)
PIECES = [b"Hm", b"</think>", b"\n", b"\xc3", b"\xa9", b" a", b"<tool_call>", b"{}"]
STRICT = {"type": "function", "name": "f", "strict": True}


def reply_to(**fields):
    body = parse(json.dumps({"input": "hi"} | fields).encode(), ResponsesBody)
    return ResponseReply("r", "m", body, SimpleNamespace(piece=PIECES.__getitem__))


def calling(index, name="f", arguments="{}", finish=None):
    return [Delta(0, calls=[Call(index, arguments, f"c{index}", name)], finish=finish)]


def done(events):
    return [
        to_builtins(event["item"])
        for event in events
        if event["type"] == "response.output_item.done"
    ]


@pytest.mark.parametrize("fails", [True, False])
def test_no_call_is_done_before_strict_tools_have_been_checked(fails):
    reply = reply_to(tools=[STRICT])
    events = [event for index in range(3) for event in reply.chunks(calling(index), None)]
    assert events and not [event for event in events if event["type"].endswith(".done")]
    if fails:
        events += reply.failure(RequestError(Problem.INVALID, "The first call is invalid."))
        assert not done(events) and events[-1]["type"] == "response.failed"
        assert {item.status for item in events[-1]["response"].output} == {"incomplete"}
    else:
        events += reply.chunks([Delta(0, finish="tool_calls")], USAGE)
        assert [item["call_id"] for item in done(events)] == ["c0", "c1", "c2"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


@pytest.mark.parametrize("finish", ["length", "stop"])
def test_half_a_built_in_call_is_never_sent(finish):
    reply = reply_to(tools=[{"type": "shell"}])
    (last,) = reply.chunks(calling(0, "shell", '{"commands": ["rm -r /t', finish), USAGE)
    assert last["response"].output == []


def test_half_a_custom_call_has_no_input():
    reply = reply_to(tools=[{"type": "custom", "name": "f"}])
    (item,) = done(reply.chunks(calling(0, "f", '{"input": "rm -r /t', "length"), USAGE))
    assert (item["status"], item["input"]) == ("incomplete", "")


def test_half_a_surrogate_pair_in_decoded_arguments_can_be_sent():
    reply = reply_to(tools=[{"type": "custom", "name": "f"}, {"type": "shell"}])
    events = reply.chunks(calling(0, "f", r'{"input": "a\ud83d"}'), None)
    events += reply.chunks(calling(1, "shell", r'{"commands": ["\ud83d"]}', "tool_calls"), USAGE)
    custom, shell = done(events)
    assert (custom["input"], shell["action"]) == ("a\ufffd", {"commands": ["\ufffd"]})


@pytest.mark.parametrize("is_whole", [True, False])
def test_log_probabilities_are_those_of_the_text_alone(is_whole):
    deltas = [Delta(0, reasoning="Hm"), *(Delta(0, text) for text in ("", "", "", "é", " a", ""))]
    deltas += calling(0, finish="tool_calls")
    for token, delta in enumerate(deltas):
        delta.logprobs = [(token, Logprobs(-token, [(0, -0.5)]))]
    if is_whole:
        for later in deltas[1:]:
            deltas[0].extend(later)
    events = reply_to(tools=[STRICT], top_logprobs=1).chunks(deltas[: 1 if is_whole else 8], USAGE)
    events = to_builtins(events)
    found = events[-1]["response"]["output"][1]["content"][0]["logprobs"]
    assert [entry["logprob"] for entry in found] == [-2, -3, -4, -5]
    assert bytes(byte for entry in found for byte in entry["bytes"]).decode() == "\né a"
    assert found[0]["top_logprobs"] == [{"token": "Hm", "logprob": -0.5, "bytes": [72, 109]}]
    streamed = [e["logprobs"] for e in events if e["type"] == "response.output_text.delta"]
    assert [entry for entries in streamed for entry in entries] == found


def test_reasoning_can_be_left_out():
    reply = reply_to(include_reasoning=False)
    output = reply.whole([Delta(0, "Hi", finish="stop", reasoning="Hm")], USAGE).output
    assert [item.type for item in output] == ["message"]
