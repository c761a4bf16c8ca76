"""Sessions in the shapes that Codex sends. Each turn must find the one before it cached."""

import json

import pytest

from baton.blocks import BLOCK_TOKENS
from tests.support.images import data_url, noise
from tests.support.scripted import kimi_says

TEXT = {"type": "object", "properties": {"text": {"type": "string"}}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": TEXT}
PATCH = {"type": "custom", "name": "patch"}
READ = {"type": "function", "name": "read", "parameters": TEXT}
HEADER = "x-baton-reasoning-context"
REASONING = "Let me think. " * 3


class Session:
    def __init__(self, rig, *tools):
        self._rig, self._computed, self._calls = rig, 0, 0
        self.history = [{"role": "user", "content": "hi"}]
        self.fields = {"tools": tools, "include": ["reasoning.encrypted_content"]}

    def post(self, context, **fields):
        body = {"input": self.history, "max_output_tokens": 400} | self.fields | fields
        headers = {HEADER: context} if context else {}
        return self._rig.http.post("/v1/responses", json=body, headers=headers)

    async def turn(self, text, *calls):
        """Returns the reply's last item."""
        self._rig.say(kimi_says(text, *calls, reasoning=REASONING, first=self._calls))
        response = (await self.post("all_turns")).raise_for_status().json()
        usage = response["usage"]
        assert usage["input_tokens_details"]["cached_tokens"] >= self._computed - BLOCK_TOKENS
        self._computed, self._calls = usage["total_tokens"], self._calls + len(calls)
        self.history += response["output"]
        return self.history[-1]

    def answer(self, **fields):
        call = self.history[-1]
        kind = f"{call['type']}_output".replace("tool_search_call", "tool_search")
        self.history.append({"type": kind, "call_id": call["call_id"]} | fields)


async def test_a_tool_that_a_search_finds_can_be_called_from_then_on(scripted):
    session = Session(scripted, SEARCH, {"type": "web_search"})
    call = await session.turn("", ("tool_search", {"text": "files"}))
    assert (call["type"], call["execution"]) == ("tool_search_call", "client")
    assert call["arguments"] == {"text": "files"}
    members = [READ | {"defer_loading": True}, PATCH]
    session.answer(tools=[{"type": "namespace", "name": "files", "tools": members}])
    call = await session.turn("", ("files__patch", {"input": "+a"}))
    assert (call["type"], call["namespace"], call["name"]) == ("custom_tool_call", "files", "patch")
    session.answer(output="ok")
    await session.turn("Done.")
    session.history.append({"role": "user", "content": "And now?"})
    call = await session.turn("", ("files__read", {"text": "."}))
    assert (call["namespace"], call["name"]) == ("files", "read")
    assert "files__read" not in scripted.prompts[0]


async def test_files_in_results_and_a_subagents_answer_do_not_end_a_session(scripted):
    session = Session(scripted, READ)
    await session.turn("", ("read", {}))
    pdf = {"type": "input_file", "file_data": "data:application/pdf;base64,JVBERi0="}
    image = {"type": "input_image", "image_url": data_url(noise(56, 56))}
    session.answer(output=[pdf, image, {"type": "input_smell"}])
    await session.turn("Waiting.")
    content = [{"type": "encrypted_content", "encrypted_content": "Two files."}]
    session.history.append({"type": "agent_message", "author": "/root/a", "content": content})
    await session.turn("Two.")
    prompt = scripted.prompts[-1]
    assert prompt.count("was left out") == 2 and len(scripted.submits[-1].images) == 1
    assert "/root/a:\nTwo files." in prompt


@pytest.mark.parametrize("separators", [(", ", ": "), (",", ":")])
@pytest.mark.parametrize("is_ascii", [False, True])
async def test_decoded_arguments_return_as_the_model_formatted_them(scripted, separators, is_ascii):
    session, text = Session(scripted, SEARCH, PATCH), "é\n" + "a long line " * 3
    spelling = {"separators": separators, "ensure_ascii": is_ascii}
    call = await session.turn("", ("tool_search", json.dumps({"text": text}, **spelling)))
    assert call["arguments"] == {"text": text}
    session.answer(tools=[])
    call = await session.turn("", ("patch", json.dumps({"input": text}, **spelling)))
    assert call["input"] == text
    session.answer(output="ok")
    await session.turn("Done.")


async def test_earlier_turns_keep_their_reasoning_only_on_request(scripted):
    session = Session(scripted)
    await session.turn("One.")
    session.history.append({"role": "user", "content": "And now?"})

    async def keeps(header, field=None):
        (await session.post(header, reasoning={"context": field})).raise_for_status()
        return REASONING in scripted.prompts[-1]

    assert not await keeps(None)
    assert await keeps(None, "all_turns") and await keeps("all_turns", "auto")
    assert not await keeps("all_turns", "current_turn")
    refusal = await session.post("all")
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, HEADER)
