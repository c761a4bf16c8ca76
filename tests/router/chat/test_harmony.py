"""Harmony's prompts, grammar and parser, with no workers."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from baton.errors import SetupError
from router.chat.prompt_encoder import PromptEncoder
from router.errors import RequestError
from router.request import Chat, Delta, OutputFormat, Request, ToolChoice
from tests.support import chats
from tests.support.chats import ASK, assistant, prompt, tool_result
from tests.support.families import ARGUMENTS, JSON, TOOLS
from tests.support.harmony import CALL, NEXT, RETURN, TOKENS, harmony_says, write_harmony
from tests.support.models import CONTROL, END

generate = partial(chats.generate, stop=RETURN)
READ, PARSED = ("read", JSON), [("read", ARGUMENTS)]
RESULT, MORE = tool_result("functions.read:0"), {"role": "user", "content": "More"}
WITH_TOOLS = Chat([ASK], tools=TOOLS)


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return write_harmony(tmp_path_factory.mktemp("harmony"))


@pytest.fixture(scope="module")
def encoder(spec):
    return PromptEncoder(spec)


@pytest.mark.parametrize("preamble", ["", "Reading <b>."])
@pytest.mark.parametrize("reasoning", [None, "Hm <b>"])
def test_a_call_is_allowed_parsed_and_rendered_as_it_was_generated(encoder, reasoning, preamble):
    assert encoder.describe_tools() == "calls tools in the harmony format"
    text = harmony_says(preamble, READ, reasoning)
    assert generate(encoder, text, WITH_TOOLS) == (reasoning or "", preamble, PARSED)
    history = ASK, assistant(preamble, reasoning, [READ]), RESULT
    assert prompt(encoder, *history, tools=TOOLS) == (
        f"{prompt(encoder, ASK, tools=TOOLS)}{text}<|call|>"
        f"<|start|>functions.read to=assistant<|channel|>commentary<|message|>ok{NEXT}"
    )
    for wrong in (text.replace(".read", ".erase"), text.replace("[1, 2]", "[1, null]"), text[:-1]):
        assert generate(encoder, wrong, WITH_TOOLS) is None


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.NAME<|channel|>commentary json",
        " to=functions.NAME<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.NAME<|constrain|>json",
        "<|channel|>commentary to=functions.NAME json",
        "<|channel|>commentary to=functions.NAME",
        "<|channel|>analysis to=functions.NAME code",
    ],
)
@pytest.mark.parametrize("name", ["read", "read_all", "say it", "é.x"])
def test_the_recipient_may_be_in_either_place(encoder, header, name):
    names = "read", "read_all", "say it", "é.x"
    tools = [{"type": "function", "function": {"name": each}} for each in names]
    call = header.replace("NAME", name) + "<|message|>{}"
    for before, reasoning in [("", ""), (f"<|channel|>analysis<|message|>Hm{NEXT}", "Hm")]:
        reply = generate(encoder, before + call, Chat([ASK], tools=tools))
        assert reply == (reasoning, "", [(name, {})])


def test_tool_choice_decides_which_replies_are_allowed(encoder):
    replies = {
        "answer": harmony_says("Yo", None, "Hm"),
        "read": harmony_says("", READ, "Hm"),
        "read_all": harmony_says("", ("read_all", "{}")),
        "preamble": harmony_says("Wait.", READ),
        "only reasoning": "<|channel|>analysis<|message|>Hm",
        "reasoning twice": f"<|channel|>analysis<|message|>A{NEXT}" + harmony_says("", READ, "B"),
    }
    for choice, allowed in [
        (ToolChoice("auto"), {"answer", "read", "read_all", "preamble"}),
        (ToolChoice("none"), {"answer"}),
        (ToolChoice("required"), {"read", "read_all"}),
        (ToolChoice("required", ("read",)), {"read"}),
    ]:
        chat = Chat([ASK], tools=TOOLS, tool_choice=choice)
        assert {name for name, text in replies.items() if generate(encoder, text, chat)} == allowed


def test_a_format_holds_the_answer_and_leaves_the_reasoning_and_calls_free(encoder):
    wanted, answer = OutputFormat("json", None, "format"), '{"a": "<b>"}'
    text = harmony_says(answer, None, "Hm")
    for chat in (Chat([ASK]), WITH_TOOLS):
        for each in (text, text.replace("final", "final <|constrain|>json")):
            assert generate(encoder, each, chat, wanted) == ("Hm", answer, [])
        assert generate(encoder, harmony_says("No."), chat, wanted) is None
    assert generate(encoder, harmony_says("", READ), WITH_TOOLS, wanted) == ("", "", PARSED)
    assert generate(encoder, harmony_says("Wait.", READ), WITH_TOOLS, wanted) is None
    assert generate(encoder, answer, Chat([ASK], thinking=False), wanted) == ("", answer, [])


def test_thinking_can_be_turned_off(encoder):
    first = prompt(encoder, ASK, thinking=False)
    assert ("effort=low" in first, first.endswith("<|channel|>final<|message|>")) == (True, True)
    assert generate(encoder, "Yo", Chat([ASK], thinking=False)) == ("", "Yo", [])
    assert prompt(encoder, ASK, assistant("Yo"), MORE, thinking=False).startswith(first + "Yo")
    chat = Chat([ASK], tools=TOOLS, thinking=False)
    assert generate(encoder, harmony_says("", READ), chat) == ("", "", PARSED)
    assert generate(encoder, harmony_says("Yo"), chat) == ("", "Yo", [])
    assert generate(encoder, harmony_says("Yo", None, "Hm"), chat) is None


def test_every_effort_becomes_one_of_three(encoder):
    for asked, own in {None: "medium", "minimal": "low", "high": "high", "max": "high"}.items():
        assert f"effort={own}<" in prompt(encoder, ASK, effort=asked)


def test_reasoning_goes_at_a_final_answer_unless_it_is_kept(encoder):
    loop = assistant("", "First", [READ]), RESULT
    history = ASK, *loop, assistant("Yo", "Second"), MORE, assistant("", "Third", [READ]), RESULT
    for keeps, shown in [(None, ["Third"]), (True, ["First", "Second", "Third"])]:
        text = prompt(encoder, *history, keeps_reasoning=keeps)
        assert [word for word in ("First", "Second", "Third") if word in text] == shown
        assert f"<|channel|>final<|message|>Yo<|end|><|start|>user<|message|>More{NEXT}" in text


def test_parallel_calls_of_another_model_are_each_followed_by_their_result(encoder):
    calls = assistant("", None, [READ, ("read_all", "")])
    text = prompt(encoder, ASK, calls, tool_result("functions.read_all:1", "all"), RESULT)
    result = "<|call|><|start|>functions.{} to=assistant<|channel|>commentary<|message|>{}" + NEXT
    assert text.endswith(
        harmony_says("", READ)
        + result.format("read", "ok")
        + harmony_says("", ("read_all", "{}"))
        + result.format("read_all", "all")
    )


def test_later_system_messages_and_tools_are_developer_messages_in_place(encoder):
    first, later = ({"role": "system", "content": text} for text in ("One", "Two"))
    history = first, ASK, later | {"tools": TOOLS[1:]}
    assert prompt(encoder, *history).endswith(
        "<|start|>developer<|message|>One<|end|><|start|>user<|message|>Hi<|end|>"
        f"<|start|>developer<|message|>Two<|end|><|start|>developer<|message|>[read_all]{NEXT}"
    )
    text = harmony_says("", ("read_all", "{}"))
    assert generate(encoder, text, Chat(list(history)))[2] == [("read_all", {})]


def test_a_tool_on_which_the_template_would_fail_is_declared(encoder):
    parameters = {"properties": {"level": {"enum": [1, 2], "default": 1}}}
    function = {"name": "set", "description": None, "parameters": parameters}
    assert "[set level=1]" in prompt(encoder, ASK, tools=[{"function": function}])
    assert parameters["properties"]["level"]["default"] == 1


def test_an_unfinished_reply_goes_on_where_it_stopped(encoder):
    first = prompt(encoder, ASK, tools=TOOLS)
    for last, written, rest, reply in [
        (assistant("", "So"), "<|channel|>analysis<|message|>So",
         f" far{NEXT}{harmony_says('Yo')}", (" far", "Yo", [])),
        (assistant("One,", "Hm"), harmony_says("One,", None, "Hm"), " two", ("", " two", [])),
    ]:  # fmt: skip
        assert prompt(encoder, ASK, last, tools=TOOLS, continues=True) == first + written
        assert generate(encoder, rest, Chat([ASK, last], tools=TOOLS, continues=True)) == reply


def test_special_tokens_that_a_client_types_stay_text(encoder):
    def controls(text):
        tools = [{"function": {"name": text, "description": text}}]
        said = [{"role": role, "content": text} for role in ("system", "user", "system")]
        history = assistant(text, text, [(text, text)]), tool_result("", text) | {"tools": TOOLS}
        chat = Chat([*said, *history, assistant(text, text)], tools=tools, continues=True)
        chat.effort = text
        return [token for token in encoder.encode(chat, "messages").tokens if token >= 256]

    assert controls("".join(CONTROL + TOKENS)) == controls("x")


@pytest.mark.parametrize(
    ("text", "reply"),
    [
        ("No header", ("", "No header")),
        (f"<|channel|>commentary<|message|>A{NEXT}<|channel|>final<|message|>B", ("", "A\n\nB")),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "")),
        ("<|channel|>commentary to=functions.read<|message|>{}", ("{}", "")),
        ("<|channel|>analysis<|message|>Hm<|channel|>final<|message|>Yo", ("Hm", "Yo")),
        (f"<|channel|>final<|message|>Yo{NEXT}<|channel|>analysis<|message|>Hm", ("", "Yo")),
        (f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>fin", ("Hm", "")),
        (" to=user<|channel|>final<|message|>Yo", ("", "Yo")),
        ("<|channel|>final to=reader<|message|>Yo", ("", "Yo")),
        ("<|channel|>commentary to=assistant<|message|>Yo", ("", "Yo")),
        ("<|channel|>commentary to=users.find<|message|>{}", ("{}", "")),
        ("<|channel|>analysis to=user<|message|>Hm", ("Hm", "")),
        ("<|channel|>final Hello there", ("", "Hello there")),
        ("<|channel|>final Set it to=5", ("", "Set it to=5")),
        ("<|channel|>final <|constrain|>json{}", ("", "{}")),
        ("<|channel|>final answer<|message|>Yo", ("", "Yo")),
        (f"<|channel|>analysis Hm{NEXT}<|channel|>finalYo<|end|>", ("Hm", "Yo")),
        ("<|channel|>analysis Hm<|channel|>final<|message|>Yo", ("Hm", "Yo")),
        (f"<|channel|>analysis<|message|>Hm{NEXT} Yo", ("Hm", "Yo")),
        (f"<|channel|>analysis<|message|>A{NEXT}<|channel|>analysis<|message|>B", ("A\n\nB", "")),
    ],
)
def test_without_a_grammar_neither_headers_nor_reasoning_become_content(encoder, text, reply):
    assert generate(encoder, text, Chat([ASK])) == (*reply, [])


def deltas(encoder, text, chat):
    """What the client has before the reply ends, and what the end adds."""
    request = Request(prompt=chat, prompt_field="messages")
    processor = encoder.reply_spec(request, encoder.encode(chat, "")).new_processor()
    streamed, last = Delta(0), Delta(0)
    for token in encoder.tokenizer.encode(text):
        processor.push(token, streamed)
    processor.end(last)
    return streamed, last


def test_a_long_answer_with_no_message_token_streams(encoder):
    streamed, last = deltas(encoder, "<|channel|>final " + "Yo " * 40, Chat([ASK]))
    assert (streamed.text, last.text) == ("Yo " * 40, "")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.say it <|constrain|>json",
        " to=functions.say it<|channel|>analysis code",
        "<|channel|>final json",
    ],
)
def test_a_header_that_is_cut_short_gives_no_text(encoder, header):
    chat = Chat([ASK], tools=[{"function": {"name": "say it"}}])
    tokens = encoder.tokenizer.encode(NEXT + header)
    for end in range(1, len(tokens) + 1):
        cut = b"".join(map(encoder.tokenizer.piece, tokens[:end])).decode()
        streamed, last = deltas(encoder, "<|channel|>analysis<|message|>Hm" + cut, chat)
        assert (streamed.reasoning + last.reasoning, streamed.text + last.text) == ("Hm", ""), cut


FRAGMENTS = [*CONTROL, *TOKENS, "analysis", "final", " to=functions.read", " ", "{", "}", '"', "é"]


@given(fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=20))
def test_any_tokens_parse_and_keep_the_order_of_a_reply(encoder, fragments):
    request = Request(prompt=WITH_TOOLS, prompt_field="messages")
    processor = encoder.reply_spec(request, encoder.encode(WITH_TOOLS, "")).new_processor()
    kinds = []
    for token in encoder.tokenizer.encode("".join(fragments)):
        processor.push(token, delta := Delta(0))
        kinds += [n for n, part in enumerate((delta.reasoning, delta.text, delta.calls)) if part]
        assert "<|" not in delta.reasoning + delta.text
    assert kinds == sorted(kinds)


def test_what_cannot_work_is_refused(spec, tiny, encoder):
    for stops in ([RETURN], [END, RETURN, CALL]):
        with pytest.raises(SetupError, match=f"must list {RETURN} and {CALL} .* and not {END}"):
            PromptEncoder(replace(spec, stop_tokens=stops))
    with pytest.raises(SetupError, match=r"Harmony chat format, and cannot use .* hermes"):
        PromptEncoder(replace(spec, tool_format="hermes"))
    with pytest.raises(SetupError, match="cannot use `tool_format` harmony"):
        PromptEncoder(replace(tiny, tool_format="harmony"))
    with pytest.raises(RequestError, match="runs no `builtin_tools`"):
        prompt(encoder, ASK, variables={"builtin_tools": ["python"]})
