"""The parsers of each family give one result under any chunking, and survive any input."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.chat.replies.calls import JsonCalls, KimiCalls
from router.chat.replies.events import Marker
from router.chat.replies.parser import Parser, Thought
from router.chat.replies.reader import Reader
from router.chat.text import TextStream
from router.request import Delta

THINK, THINK_END, CALLS, CALL, ARGUMENTS, CALL_END, OTHER = Marker
PARSERS = {
    "kimi": lambda: Parser(Thought.OPEN, KimiCalls()),
    "hermes": lambda: Parser(Thought.POSSIBLE, JsonCalls(), trims=True),
    "generic": lambda: Parser(Thought.NONE, JsonCalls(), b"<tool_call>", trims=True),
    "granite": lambda: Parser(Thought.NONE, JsonCalls(), b"<tool_call>"),
    "json or calls": lambda: Parser(Thought.NONE, JsonCalls(), b"<tool_call>", False),
}


def chunked(parts, cuts):
    """Cuts the text between markers at each byte offset in `cuts`."""
    pieces, done = [], 0
    for part in parts:
        if isinstance(part, Marker):
            pieces.append(part)
            continue
        data = part if isinstance(part, bytes) else part.encode()
        edges = sorted({0, len(data), *(cut - done for cut in cuts if 0 < cut - done < len(data))})
        pieces += [data[start:end] for start, end in pairwise(edges)]
        done += len(data)
    return pieces


def read(family, parts, cuts=(), stops=()):
    """As a streaming client would put it together, from a delta for each piece."""
    pieces = chunked(parts, cuts)
    reader, whole = Reader(pieces.__getitem__, TextStream(stops), PARSERS[family]()), Delta(0)
    for index in range(len(pieces)):
        reader.push(index, delta := Delta(0))
        assert not (whole.calls and delta.text) and not (whole.text and delta.reasoning)
        whole.extend(delta)
    reader.end(whole)
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.calls]


def spelled(family, reasoning, text, calls):
    objects = [f'{{"name": {json.dumps(name)}, "arguments": {given}}}' for name, given in calls]
    if family == "kimi":
        own = [
            (CALL, f"functions.{n}:{i}", ARGUMENTS, a, CALL_END) for i, (n, a) in enumerate(calls)
        ]
        return [reasoning, THINK_END, text, *([CALLS, *sum(own, ()), OTHER] if calls else [])]
    if family == "granite":
        return [text, *([CALLS, f"[{', '.join(objects)}]"] if calls else [])]
    if family == "generic":
        return [text + "".join(f"\n<tool_call>\n{each}\n</tool_call>" for each in objects)]
    tagged = [part for each in objects for part in ("\n", CALLS, f"\n{each}\n", OTHER)]
    return [THINK, f"\n{reasoning}\n", THINK_END, f"\n\n{text}", *tagged]


AWKWARD = st.text('ab é🙂\n<>{}"\\:_tolc', max_size=30)
PROSE = AWKWARD.map(lambda text: text.strip("\n")).filter(lambda text: "<tool_call>" not in text)
VALUES = st.recursive(
    AWKWARD | st.integers(), lambda inner: st.dictionaries(AWKWARD, inner), max_leaves=5
)
TAGGED = st.sampled_from(["</tool_call>", "<tool_call>", '"name": "x", "arguments": {'])
OBJECTS = st.dictionaries(AWKWARD, VALUES | TAGGED, max_size=3).map(
    lambda v: json.dumps(v, ensure_ascii=False)
)
NAMES = st.sampled_from(["read", "run-tests", "a.b:c", "löschen", 'say "hi"'])
CUTS = st.sets(st.integers(0, 300), max_size=60) | st.just(range(2000))


@pytest.mark.parametrize("family", ["kimi", "hermes", "generic", "granite"])
@given(PROSE, PROSE, st.lists(st.tuples(NAMES, OBJECTS), max_size=3), CUTS)
def test_a_reply_comes_back_whole_however_it_is_cut(family, reasoning, text, calls, cuts):
    reasoning = reasoning if family in ("kimi", "hermes") else ""
    assert read(family, spelled(family, reasoning, text, calls), cuts) == (reasoning, text, calls)


FRAGMENTS = [b"<tool_call>", b"<tool", b'{"name": "f", "arguments": ', b'"name": "\\u', b"{", b"}",
             b'"', b"\\", b"\n", b" ", b"functions.f:0", b"\xf0\x9f", b"END"]  # fmt: skip
GARBAGE = st.lists(st.sampled_from([*Marker, *FRAGMENTS]) | st.binary(max_size=4), max_size=25)


@pytest.mark.parametrize("family", PARSERS)
@settings(max_examples=300)
@given(GARBAGE, CUTS)
def test_any_input_gives_one_result_and_no_error(family, parts, cuts):
    fused = []
    for part in parts:
        joins = fused and isinstance(part, bytes) and isinstance(fused[-1], bytes)
        fused.append(fused.pop() + part if joins else part)
    assert read(family, fused, cuts, ["END"]) == read(family, fused, (), ["END"])


@pytest.mark.parametrize("cuts", [(), range(0, 20_000, 7), range(20_000)])
def test_row_25_kimi_calls_in_their_awkward_forms(cuts):
    big = json.dumps({"text": "é" * 5000}, ensure_ascii=False)
    first = [CALL, "\nfunctions.write:0\n", ARGUMENTS, big, CALL_END]
    second = [CALL, "run.all-tests:1", ARGUMENTS, "{}", CALL_END]
    parts = ["Hm.", THINK_END, "Writing.", CALLS, " \n", *first, *second, "\n", OTHER]
    assert read("kimi", parts, cuts) == (
        "Hm.",
        "Writing.",
        [("write", big), ("run.all-tests", "{}")],
    )


def test_kimi_may_repeat_the_opening_of_its_reasoning_and_call_without_closing_it():
    parts = [THINK, "Hm.", CALLS, CALL, "functions.f:0", ARGUMENTS, "{}", CALL_END]
    assert read("kimi", parts) == ("Hm.", "", [("f", "{}")])


def test_a_stop_string_cuts_only_content():
    parts = ["END", THINK_END, "ok", CALLS, CALL, "f:0", ARGUMENTS, '{"a": "END"}', CALL_END]
    assert read("kimi", parts, stops=["END"]) == ("END", "ok", [("f", '{"a": "END"}')])
    assert read("kimi", [THINK_END, "okEND", *parts[3:]], stops=["END"]) == ("", "ok", [])


def test_a_tag_inside_a_json_answer_opens_no_call():
    answer = '{"a": "<tool_call>"}'
    assert read("json or calls", [answer], range(30)) == ("", answer, [])
    assert read("json or calls", ['<tool_call>{"name": "f", "arguments": {}}'])[2] == [("f", "{}")]
