"""What agents such as Claude Code need from the Messages API for a session to go on, cached."""

import json
import re

import anthropic
import pytest
from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS
from router.api.anthropic import replies
from router.request import Call, Delta
from tests.integration.test_anthropic import (
    HELLO,
    INSTANT,
    LATE,
    READ,
    connect,
    streamed,
    text,
    user,
    whole,
)
from tests.support.images import data_url, noise
from tests.support.scripted import NAME, ScriptedRig, kimi_says

AS_CLAUDE_CODE = {
    "extra_headers": {"x-claude-code-session-id": "1"},
    "thinking": {"type": "adaptive", "display": "updates"},
    "extra_body": {
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    },
}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
UNIQUE = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
TAGS = {"type": "object", "properties": {"tags": UNIQUE}}
both_ways = pytest.mark.parametrize("ask", [whole, streamed])


def image(picture):
    source = {"type": "base64", "data": data_url(picture).partition(",")[2]}
    return {"type": "image", "source": source}


def rewritten(block):
    """Imitates Claude Code, which reorders keys, fills in defaults and sends `2.0` as `2`."""
    block = block.model_dump(exclude_none=True)
    if block["type"] == "tool_use":
        given = json.loads(re.sub(r"\.0\b", "", json.dumps(block["input"])))
        defaults = {"all": False} if block["name"] == "edit" else {}
        block["input"] = defaults | dict(reversed(given.items()))
    return block


class Session:
    """Keeps the history as Claude Code does, and checks that each turn finds the last cached."""

    def __init__(self, rig, client, **fields):
        self._rig, self._client, self._fields = rig, client, AS_CLAUDE_CODE | fields
        self._history, self._call_id, self._calls, self._known = [], None, 0, 0

    async def send(self, blocks, words, *calls):
        self._history.append(user(*blocks))
        self._rig.say(kimi_says(words, *calls, reasoning="Let me think.", first=self._calls))
        reply = await streamed(self._client, messages=self._history, **self._fields)
        usage = reply.usage
        assert usage.cache_read_input_tokens >= self._known - BLOCK_TOKENS
        self._known = usage.cache_read_input_tokens + usage.input_tokens + usage.output_tokens
        kept = [b for b in reply.content if b.type != "text" or b.text.strip()]
        self._history.append({"role": "assistant", "content": list(map(rewritten, kept))})
        made = [block for block in reply.content if block.type == "tool_use"]
        assert [block.name for block in made] == [name for name, _ in calls]
        self._call_id, self._calls = made and made[0].id, self._calls + len(made)
        return reply

    def result(self, *blocks):
        return {"type": "tool_result", "tool_use_id": self._call_id, "content": list(blocks)}


async def test_a_session_with_a_pdf_an_image_and_a_tool_search_stays_cached(agent_kimi):
    spec = replace(agent_kimi, aliases=["claude-*"])
    async with ScriptedRig(spec) as rig, connect(rig) as client:
        session, path = (
            Session(rig, client, model="claude-opus-5", tools=[LATE, READ]),
            {"path": "a"},
        )
        first = await session.send([text("Read the PDF")], "Reading.", ("read", path))
        assert first.model == "claude-opus-5"
        await session.send([session.result(PDF)], "I cannot.")
        await session.send([text("Never mind")], "", ("read", path))
        await session.send([session.result(image(noise(56, 56)))], "", ("read", path))
        found = session.result({"type": "tool_reference", "tool_name": "late"})
        await session.send([found, text("Tool loaded.")], "", ("late", path))
        await session.send([session.result(text("Done"))], "Done.")
        await session.send([text("Again")], "", ("late", path))
        assert [prompt.count("Comes late.") for prompt in rig.prompts] == [0, 0, 0, 0, 1, 1, 1]
        assert "[A PDF was left out here" in rig.prompts[-1]
        assert len(rig.submits[-1].images) == 1
        assert (await whole(client, model="claude-haiku-5", max_tokens=1)).model == NAME


async def test_a_call_stays_cached_however_the_model_formatted_it(scripted):
    keys = {"old": {}, "new": {}, "line": {}, "all": {"default": False}}
    edit = {"name": "edit", "input_schema": {"type": "object", "properties": keys}}
    long, short = "n" * 300, "o" * 40
    async with connect(scripted) as client:
        session = Session(scripted, client, tools=[edit], max_tokens=600)
        blocks = [text("Edit")]
        for words, written in (
            ("\n", f'{{"old":"{short}"}}'),
            ("", f'{{"line": 2.0, "old": "{short}"}}'),
            ("", f'{{ "new" : "{long}", "line": 1, "all": false, "old": "{short}" }}'),
        ):
            await session.send(blocks, words, ("edit", written))
            blocks = [session.result()]
        await session.send(blocks, "Done.")


@pytest.mark.parametrize(("seconds", "is_held"), [(3600, True), (0, False)])
def test_claude_code_waits_for_a_whole_call_but_not_for_ever(monkeypatch, seconds, is_held):
    monkeypatch.setattr(replies, "_HELD_SECONDS", seconds)
    reply = replies.MessageReply(
        "1", "kimi", context=9000, max_tokens=None, hides_thinking=False, holds_calls=True
    )
    begun = Delta(0, calls=[Call(0, '{"new": "' + "n" * 300, "functions.edit:0", "edit")])
    assert (reply.chunks([begun], None) == []) == is_held


async def test_a_new_attachment_is_refused_in_the_words_that_claude_code_acts_on(scripted):
    for block, words in ((PDF, "PDF"), (image(b"<svg/>"), "image")):
        reply = await scripted.http.post("/v1/messages", json=HELLO | {"messages": [user(block)]})
        assert reply.status_code == 400
        message = reply.json()["error"]["message"]
        assert message.startswith("Invalid `messages[0].content[0].source`")
        assert message.endswith(f"Could not process {words}.")


@both_ways
async def test_a_thinking_budget_ends_the_reasoning_and_leaves_room_to_answer(scripted, ask):
    scripted.say("x" * 20 + "?Answer")  # the end of the reasoning takes the place of "?"
    async with connect(scripted) as client:
        reply = await ask(client, thinking={"type": "enabled", "budget_tokens": 20})
    assert (reply.content[0].thinking, reply.content[1].text) == ("x" * 20, "Answer")


async def test_reasoning_and_the_template_take_other_servers_settings_too(scripted):
    thought = {"type": "thinking", "thinking": "Hmm.", "signature": "x"}
    messages = [user(text("a")), {"role": "assistant", "content": [thought, text("b")]}, user()]
    for fields, is_kept, ending in (
        ({}, False, "<think>"),
        ({"thinking": {"type": "enabled", "keep": "all"}}, True, "<think>"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False, "<think></think>"),
    ):
        body = HELLO | {"messages": messages, "max_tokens": 1} | fields
        (await scripted.http.post("/v1/messages", json=body)).raise_for_status()
        assert ("Hmm." in scripted.prompts[-1]) == is_kept
        assert scripted.prompts[-1].endswith(ending)


@both_ways
async def test_a_last_assistant_turn_is_continued(scripted, ask):
    scripted.say(" four")
    messages = [user(text("Count")), {"role": "assistant", "content": "One, two, three,"}]
    async with connect(scripted) as client:
        for fields in ({}, INSTANT, {"tools": [READ]}):
            reply = await ask(client, messages=messages, **fields)
            assert ([b.text for b in reply.content], reply.stop_reason) == ([" four"], "end_turn")
            assert scripted.prompts[-1].endswith("<think></think>One, two, three,")
            count = await client.messages.count_tokens(model="kimi", messages=messages, **fields)
            assert count.input_tokens == len(scripted.submits[-1].tokens)
        wanted = {"format": {"type": "json_schema", "schema": TAGS}}
        with pytest.raises(anthropic.BadRequestError, match=r"`output_config\.format\.schema`"):
            await ask(client, messages=messages, output_config=wanted)


async def test_a_tool_that_the_client_runs_can_be_called(scripted):
    scripted.say(kimi_says("", ("bash", {"command": "ls"})))
    async with connect(scripted) as client:
        reply = await whole(client, tools=[{"type": "bash_20250124", "name": "bash"}], **INSTANT)
    assert [(block.name, block.input) for block in reply.content] == [("bash", {"command": "ls"})]
    assert "Runs a command" in scripted.prompts[0]


async def test_a_prompt_over_the_context_can_be_counted(scripted):
    async def count(*blocks):
        body = {"messages": [user(*blocks)]}
        return (await scripted.http.post("/v1/messages/count_tokens", json=body)).json()

    for blocks in ([], [image(noise(56, 56))]):
        short, long = await count(*blocks, text("x")), await count(*blocks, text("x" * 9001))
        assert long == {"input_tokens": short["input_tokens"] + 9000}


@pytest.mark.parametrize("stream", [False, True])
async def test_unenforced_keywords_are_named_by_the_clients_own_fields(scripted, stream):
    tools = [LATE, READ, {"name": "tag", "input_schema": TAGS}]
    fields = {"tools": tools, "output_config": {"format": {"schema": TAGS}}, "max_tokens": 1}
    reply = await scripted.http.post("/v1/messages", json=HELLO | fields | {"stream": stream})
    assert reply.headers["x-baton-unenforced"].split(", ") == [
        "tools[2].input_schema.properties.tags.uniqueItems",
        "output_config.format.schema.properties.tags.uniqueItems",
    ]


@both_ways
async def test_an_invalid_result_of_a_strict_tool_or_a_format_is_an_error(scripted, ask):
    tool, twice = {"name": "tag", "input_schema": TAGS}, {"tags": ["a", "a"]}
    wanted = {"format": {"type": "json_schema", "schema": TAGS}}
    async with connect(scripted) as client:
        scripted.say(kimi_says("", ("tag", twice)))
        assert (await ask(client, tools=[tool], **INSTANT)).content[0].input == twice
        with pytest.raises(anthropic.APIStatusError, match=r"the tool .*tag.* breaks the schema"):
            await ask(client, tools=[tool | {"strict": True}], **INSTANT)
        scripted.say(json.dumps(twice))
        with pytest.raises(anthropic.APIStatusError, match="does not match its format"):
            await ask(client, output_config=wanted, **INSTANT)
