"""What each field and block of Anthropic's Messages API becomes in a request."""

import json
import random

import pytest

from router.api.anthropic.bodies import MessagesBody
from router.api.anthropic.formatting import record_formatting, restore_formatting
from router.api.anthropic.tools import MessagesToolset
from router.api.http.parsing import parse
from router.chat.prompt_encoder import PromptEncoder
from router.errors import RequestError
from tests.router.fixtures import spell

PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
RESULT = {"type": "tool_result", "tool_use_id": "c"}


def turn(role, *blocks, **fields):
    content = [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks]
    return {"role": role, "content": content} | fields


def call(name):
    return turn("assistant", {"type": "tool_use", "id": "c", "name": name, "input": {}})


def tool(name, **fields):
    return {"name": name, "input_schema": {"type": "object"}} | fields


def request(*messages, **fields):
    given = {"messages": messages or [turn("user", "hi")]} | fields
    body = parse(json.dumps(given).encode(), MessagesBody)
    return body.request(MessagesToolset(body.tools or []))


def chat(*messages, **fields):
    return request(*messages, **fields).prompt


def declared(chat):
    """Returns the tool names at the top of the prompt, then those that each message declares."""
    lists = [chat.tools, *(message.get("tools", []) for message in chat.messages)]
    return [" ".join(each["function"]["name"] for each in tools) for tools in lists]


def test_thinking_its_budget_and_the_latest_effort_reach_the_request():
    assert chat().thinking is None
    for kind, is_on, budget in (("enabled", True, 2000), ("disabled", False, None)):
        made = request(thinking={"type": kind, "budget_tokens": 2000})
        assert (made.prompt.thinking, made.thinking_budget) == (is_on, budget)
    fields = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}
    assert (chat(**fields).thinking, chat(**fields).effort) == (True, "low")
    raised = chat(
        turn("user", "a"), {"role": "system", "output_config": {"effort": "max"}}, **fields
    )
    assert (raised.effort, len(raised.messages)) == ("max", 1)


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ("all", "abcd"),
        ({"type": "all"}, "abcd"),
        ({"type": "thinking_turns", "value": 2}, "bcd"),
        (None, "d"),
    ],
)
def test_thinking_is_kept_for_the_last_turns_and_a_tool_loop_is_one(keep, kept):
    def thought(text, *blocks):
        return turn("assistant", {"type": "thinking", "thinking": text}, *blocks)

    ask, loop = turn("user", "?"), thought("b", *call("f")["content"])
    messages = ask, thought("a"), ask, loop, turn("user", RESULT, "Loaded."), thought("c")
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    made = chat(*messages, ask, thought("d"), ask, context_management=edits)
    assert made.keeps_reasoning
    assert "".join(message.get("reasoning_content", "") for message in made.messages) == kept


def test_a_deferred_tool_is_declared_once_where_it_is_first_needed():
    tools = [tool("a", defer_loading=True), tool("search"), tool("b", defer_loading=True)]
    found = [{"type": "tool_reference", "tool_name": name} for name in ("b", "search", "gone")]
    ask, result = turn("user", "?"), turn("user", RESULT | {"content": found})
    searched = chat(ask, call("search"), result, call("b"), result, tools=tools)
    assert declared(searched) == ["search", "", "", "b", "", ""]
    assert declared(chat(ask, call("a"), turn("user", RESULT), tools=tools))[:2] == ["search", "a"]
    forced = chat(ask, tools=tools, tool_choice={"type": "tool", "name": "a"})
    assert declared(forced) == ["search", "a"]
    hosted = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    assert declared(chat(ask, tools=[hosted, *tools])) == ["a search b", ""]


def test_system_turns_add_and_remove_tools_and_can_expire():
    def change(kind, **fields):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference"} | fields}

    inline = change("addition", type="tool_definition", definition=tool("c"))
    made = chat(
        turn("user", "?"),
        turn("system", "Old", change("addition", name="b"), inline, clear_at="next_user_message"),
        turn("user", "?"),
        turn("system", "New", change("removal", name="a"), clear_at="next_user_message"),
        tools=[tool("a"), tool("b", defer_loading=True)],
    )
    assert declared(made) == ["a", "", "b c", "", "", ""]
    assert made.tool_choice.names == ("b", "c")
    assert [m["content"] for m in made.messages if m["role"] == "system"] == [
        "The tool b is now available.\nThe tool c is now available.",
        "New",
        "The tool a is no longer available.",
    ]


@pytest.mark.parametrize(
    ("kind", "fields", "has", "lacks"),
    [
        ("bash_20250124", {"input_examples": [{"command": "ls é"}]}, "ls é", "path"),
        ("text_editor_20250124", {}, "undo_edit", "insert_text"),
        ("text_editor_20250728", {"max_characters": 900}, "900 characters", "undo_edit"),
        ("memory_20250818", {}, "old_path", "undo_edit"),
        ("computer_20241022", {"display_width_px": 8, "display_height_px": 6}, "8x6", "scroll"),
        ("computer_20251124", {"enable_zoom": True}, "region", "path"),
        ("wait_20261101", {"max_wait_seconds": 30}, "30 seconds", "path"),
    ],
)
def test_a_tool_that_the_client_runs_is_declared_in_full(byte_spec, kind, fields, has, lacks):
    encoder = PromptEncoder(byte_spec)
    made = request(tools=[{"type": kind, "name": "it", "strict": True} | fields])
    prompt = encoder.encode(made.prompt, "messages")
    assert has in spell(encoder, prompt.tokens)
    assert lacks not in spell(encoder, prompt.tokens)
    assert encoder.reply_spec(made, prompt).unenforced == ()


def test_what_another_server_ran_or_summarized_reaches_the_model_as_text():
    page = {"type": "web_search_result", "title": "Nile", "url": "nile.test"}
    fetched = {"content": PDF | {"source": {"type": "base64", "data": "QUFB"}}, "encrypted_a": "z"}
    answer = turn(
        "assistant",
        "Dropped",
        {"type": "compaction", "content": "Summary"},
        {"type": "mcp_tool_use", "name": "find", "input": {"q": "é"}},
        {"type": "web_search_tool_result", "content": [page]},
        {"type": "web_fetch_tool_result", "content": fetched},
    )
    made = chat(turn("user", "Dropped"), answer, turn("user", "Next"), system="Rules")
    assert ["".join(message["content"]) for message in made.messages] == [
        "Rules",
        "Summary",
        '[Ran find: {"q": "é"}]\n[Result: Nile\nnile.test\n]\n[Result: {"content": {"type": '
        '"document", "source": "A file was left out here: this model cannot read it."}}]\n',
        "Next",
    ]


def test_a_pdf_is_refused_only_in_a_last_turn_that_has_no_tool_result(byte_spec):
    encoder, loop = PromptEncoder(byte_spec), (turn("user", "?"), call("read"))
    for messages in (
        (*loop, turn("user", RESULT | {"content": [PDF]})),
        (*loop, turn("user", RESULT, PDF), turn("system", "Late")),
        (turn("user", PDF), turn("user", "Never mind")),
    ):
        prompt = encoder.encode(chat(*messages), "messages")
        assert "[A PDF was left out here" in spell(encoder, prompt.tokens)
    with pytest.raises(RequestError, match=r"`messages\[3\].content\[0\].source`: it is a PDF"):
        encoder.encode(chat(*loop, turn("user", RESULT, "So"), turn("user", PDF)), "messages")


CITED = {
    "type": "document",
    "source": {"type": "text", "data": "a"},
    "citations": {"enabled": True},
}
UNSCALED = {"type": "image", "transformations": {"oversized_image": "error"}}
REFUSED = {
    "container": {"container": "c"},
    "mcp_servers": {"mcp_servers": [{"type": "url"}]},
    "thread": {"thread": {"type": "continue", "previous_message_id": "m"}},
    "resumption": {"resumption": {"type": "enabled"}},
    "thinking.type": {"thinking": {"type": "between_tools"}},
    "output_config.task_budget": {"output_config": {"task_budget": {"total": 9}}},
    "context_management.edits[0]": {"context_management": {"edits": [{"type": "compact_1"}]}},
    "stop_sequences": {"stop_sequences": ["a"] * 33},
    "tools[0].type": {"tools": [{"type": "bash_code_execution_20250825", "name": "a"}]},
    "tools[0].allowed_callers": {"tools": [tool("a", allowed_callers=["code_execution_1"])]},
    "tools[1]": {"tools": [tool("a"), tool("a", defer_loading=True)]},
    "messages[0].content[0].citations": {"messages": [turn("user", CITED)]},
    "messages[0].content[0].transformations.oversized_image": {
        "messages": [turn("user", UNSCALED)]
    },
}


@pytest.mark.parametrize("field", REFUSED)
def test_what_would_change_the_reply_and_cannot_be_honoured_is_named(field):
    with pytest.raises(RequestError) as refusal:
        request(**REFUSED[field])
    assert f"`{field}`" in refusal.value.message


def test_what_changes_nothing_is_ignored():
    idle = {"mcp_servers": [], "resumption": {"type": "disabled"}, "context_management": {}}
    assert (
        request(**idle, speed="fast", metadata={"user_id": "a"}, fallbacks="default") == request()
    )


def test_arguments_are_formatted_as_written_whatever_order_they_come_back_in():
    draw = random.Random(0)
    values = [1, 2.5, None, "é\n", 'a", "b": {', "\\u00e9", [1, {"z": [], "a": "\\"}], "x" * 300]
    styles = [{}, {"separators": (",", ":")}, {"separators": (", ", ":")}, {"indent": 2}]
    for _ in range(300):
        keys = draw.sample(["path", "old", "new", "é", "a,b", "n"], draw.randrange(6))
        value = {key: draw.choice(values) for key in keys}
        written = json.dumps(value, ensure_ascii=draw.random() < 0.5, **draw.choice(styles))
        echoed = dict(draw.sample(list(value.items()), len(value)))
        assert restore_formatting(echoed, record_formatting(written), None) == written
        partial = record_formatting(written[: draw.randrange(len(written))])
        assert json.loads(restore_formatting(echoed, partial, None)) == value
        assert (
            json.loads(restore_formatting(echoed, draw.randbytes(draw.randrange(12)), None))
            == value
        )


def test_a_record_never_undoes_a_change_that_the_client_made():
    written, schema = '{ "n":1.50,"s":"a\\/b" }', {"properties": {"all": {"default": False}}}
    record = record_formatting(written)
    assert restore_formatting({"all": False, "s": "a/b", "n": 1.5}, record, schema) == written
    for changed in ({"n": 2, "s": "a/b"}, {"n": 1.5}, {"n": 1.5, "s": "a/b", "all": 0}):
        assert json.loads(restore_formatting(changed, record, schema)) == changed


def test_the_record_of_a_long_call_is_short_and_keeps_the_clients_values():
    written = '{ "new": "%s", "n": 2.0 }'
    record = record_formatting(written % ("a\\n" * 20_000))
    assert len(record) < 50
    assert restore_formatting({"n": 2, "new": "b" * 300}, record, None) == written % ("b" * 300)
    assert restore_formatting({"n": 2, "new": "b"}, record, None) == '{"new": "b", "n": 2}'
