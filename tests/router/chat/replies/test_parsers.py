"""The parsers of each format give one result under any chunking, and survive any input."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.chat.detokenizer import Detokenizer
from router.chat.replies.output_processor import OutputProcessor
from router.chat.replies.reasoning_parser import Delimiters, ReasoningParser, ThinkState
from router.chat.replies.tool_parser import ToolCallParser
from router.chat.tool_formats import GENERIC, KIMI, TOOL_FORMATS
from router.request import Delta

FORMATS = {f"{each.name}-{index}": each for index, each in enumerate(TOOL_FORMATS)}


class FakeValueParser:
    """Treats every argument except `n` as a string."""

    def is_text(self, key):
        return key != "n"

    def parse(self, key, text, earlier):
        return text


def read(tool_format, text, cuts=(), stops=(), **changes):
    """Returns the reply as a streaming client would assemble it from its deltas."""
    data = text if isinstance(text, bytes) else text.encode()
    edges = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    pieces = [data[start:end] for start, end in pairwise(edges)]
    triggers = {t.encode(): rest.encode() for t, rest in tool_format.openers if t}
    delimiters = {
        "think_state": ThinkState.OPEN,
        "think": b"<think>",
        "think_end": b"</think>",
        "triggers": triggers,
        "reasoning_triggers": tuple(triggers) if tool_format is KIMI else (),
    }
    calls = ToolCallParser(tool_format, str.encode, dict.fromkeys(NAMES, FakeValueParser()))
    parser = ReasoningParser(Delimiters(**delimiters | changes), calls)
    processor, whole = OutputProcessor(pieces.__getitem__, Detokenizer(stops), parser), Delta(0)
    for index in range(len(pieces)):
        processor.push(index, delta := Delta(0))
        assert not (whole.calls and delta.text) and not (whole.text and delta.reasoning)
        whole.extend(delta)
    processor.end(whole)
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.calls]


AWKWARD = st.text('ab é🙂\n<>{}"\\:_tolc\x1b', max_size=30)
PROSE = AWKWARD.map(lambda text: text.strip("\n"))
VALUES = st.recursive(
    AWKWARD | st.integers(), lambda inner: st.dictionaries(AWKWARD, inner), max_leaves=5
)
MARKUP = st.sampled_from(["</tool_call>", "<tool_call>", '"name": "x", "arguments": {'])
KEYS = st.text('ab é<{"\\', max_size=8)
OBJECTS = st.builds(
    lambda texts, other: other | texts,
    st.dictionaries(KEYS, AWKWARD | MARKUP, max_size=3),
    st.dictionaries(st.just("n"), VALUES.filter(lambda value: not isinstance(value, str))),
)
NAMES = ["read", "run-tests", "a.b:c", "löschen", 'say "hi"']
CALLS = st.lists(st.tuples(st.sampled_from(NAMES), OBJECTS), max_size=3)
CUTS = st.sets(st.integers(0, 300), max_size=60) | st.just(range(2000))
PADDED = {"think_state": ThinkState.POSSIBLE, "think_pad": 2, "answer_gap": 2, "call_gap": 2}


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=40, derandomize=True)
@given(PROSE, PROSE, CALLS, CUTS, st.booleans())
def test_a_reply_is_parsed_alike_in_any_chunking(name, reasoning, text, calls, cuts, is_padded):
    tool_format = FORMATS[name]
    calls = calls if tool_format.separator else calls[:1]
    ids = [
        (f"functions.{n}:{i}" if tool_format.has_ids else n, a) for i, (n, a) in enumerate(calls)
    ]
    rendered = "<|python_tag|>" * (tool_format.name == "llama3") + tool_format.render(ids)
    if is_padded:
        reply = f"\n<think>\n{reasoning}\n</think>\n\n{text}" + f"\n{rendered}" * bool(calls)
    else:
        reply = f"{reasoning}</think>{text}" + rendered * bool(calls)
    as_json = [(n, json.dumps(arguments, ensure_ascii=False)) for n, arguments in calls]
    assert read(tool_format, reply, cuts, **PADDED if is_padded else {}) == (
        reasoning,
        text,
        as_json,
    )


def fragments(tool_format):
    call = tool_format.render([("read", {"a": "b", "n": 1})] * 2)
    own = [part.encode() for part in re.split(r"(?=<)|(?<=>)", call)]
    others = [
        b"<think>",
        b"</think>",
        b"<tool",
        b'"\\u',
        b"{",
        b"}",
        b'"',
        b"\\",
        b"\n",
        b"\xf0\x9f",
    ]
    return st.sampled_from([*own, *others, call.encode()[:-30], b"END"])


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=100, derandomize=True)
@given(st.data(), CUTS, st.sampled_from([{}, PADDED, {"think_state": ThinkState.NONE}]))
def test_any_input_gives_one_result_and_no_error(name, data, cuts, delimiters):
    tool_format = FORMATS[name]
    text = b"".join(
        data.draw(st.lists(fragments(tool_format) | st.binary(max_size=4), max_size=25))
    )
    whole = read(tool_format, text, (), ["END"], **delimiters)
    assert read(tool_format, text, cuts, ["END"], **delimiters) == whole


SECTION, CALL = KIMI.openers[0]
ARGUMENTS, CALL_END = KIMI.after_name, KIMI.after_arguments


@pytest.mark.parametrize("cuts", [(), range(0, 20_000, 7), range(20_000)])
def test_kimi_calls_are_parsed_despite_whitespace_long_arguments_and_odd_names(cuts):
    big = json.dumps({"text": "é" * 5000}, ensure_ascii=False)
    first = f"{CALL}\nfunctions.write:0\n{ARGUMENTS}{big}{CALL_END}"
    second = f"{CALL}run.all-tests:1{ARGUMENTS}{{}}{CALL_END}"
    text = f"Hm.</think>Writing.{SECTION} \n{first}{second}\n{KIMI.closer}"
    assert read(KIMI, text, cuts) == ("Hm.", "Writing.", [("write", big), ("run.all-tests", "{}")])


def test_kimi_may_repeat_the_opening_of_its_reasoning_and_call_without_closing_it():
    text = "<think>Hm." + KIMI.render([("functions.f:0", {})])
    assert read(KIMI, text) == ("Hm.", "", [("f", "{}")])


def test_a_stop_string_cuts_only_content():
    call = KIMI.render([("f:0", {"a": "END"})])
    assert read(KIMI, f"END</think>ok{call}", stops=["END"]) == (
        "END",
        "ok",
        [("f", '{"a": "END"}')],
    )
    assert read(KIMI, f"</think>okEND{call}", stops=["END"]) == ("", "ok", [])


def test_a_tag_inside_a_json_answer_opens_no_call():
    answer, call = '{"a": "<tool_call>"}', GENERIC.render([("f", {})])
    starts = {b"<tool_call>": b'<tool_call>\n{"name": "'}
    delimiters = {"think_state": ThinkState.NONE, "triggers": {}, "starts": starts}
    assert read(GENERIC, answer, range(30), **delimiters) == ("", answer, [])
    assert read(GENERIC, call, range(30), **delimiters) == ("", "", [("f", "{}")])
