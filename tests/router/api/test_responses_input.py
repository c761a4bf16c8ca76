"""What the Responses route makes of a body, before any chat format sees it."""

import base64
import json
from typing import get_args, get_type_hints

import pytest
from openai.types.beta.beta_response_input_item_param import BetaResponseInputItemParam
from openai.types.beta.response_create_params import ResponseCreateParamsBase

from router.api.http.parsing import parse
from router.api.responses.bodies import ResponsesBody
from router.errors import RequestError
from router.request import ImagePart, UnreadablePart

HI = {"role": "user", "content": "hi"}
SEARCH = {"type": "tool_search", "execution": "client"}
SCHEMA = {"type": "json_schema", "schema": {"type": "object"}}


def function(name, **fields):
    return {"type": "function", "name": name} | fields


def namespace(name, *tools, **fields):
    return {"type": "namespace", "name": name, "tools": tools} | fields


def update(**fields):
    return {"type": "configuration_update"} | fields


def request_of(*items, **fields):
    return parse(json.dumps({"input": items or "hi"} | fields).encode(), ResponsesBody).request()


def chat_of(*items, **fields):
    return request_of(*items, **fields).prompt


def names(tools):
    return [tool["function"]["name"] for tool in tools]


def text_of(message):
    return "".join(part for part in message["content"] if isinstance(part, str))


def test_an_agents_task_reaches_the_model_even_where_the_client_calls_it_encrypted():
    def task(payload):
        parts = [
            {"type": "input_text", "text": "Task: "},
            {"type": "encrypted_content", "encrypted_content": payload},
        ]
        item = {"type": "agent_message", "author": "/a", "recipient": "/a/b", "content": parts}
        return chat_of(item).messages[0]

    assert task("Count.")["role"] == "user"
    assert text_of(task("Count.")) == "Message from the agent /a to /a/b:\nTask: Count."
    assert isinstance(task("gAAAAABm")["content"][-1], UnreadablePart)


def test_deferred_tools_wait_only_for_a_search_that_the_client_runs():
    tools = [function("now"), namespace("n", function("later", defer_loading=True))]
    assert names(chat_of(tools=[*tools, SEARCH]).tools) == ["now", "tool_search"]
    for hosted in ([{"type": "tool_search"}], [SEARCH | {"execution": "server"}], []):
        assert names(chat_of(tools=tools + hosted).tools) == ["now", "n__later"]


def test_additional_tools_are_declared_where_they_arrive():
    def more(*tools):
        return {"type": "additional_tools", "role": "developer", "tools": tools}

    late = namespace("n", {"type": "custom", "name": "b"}, function("c"), description="Maps.")
    chat = chat_of(more(function("a")), HI, more(late), HI)
    assert names(chat.tools) == ["a"]
    assert [names(m.get("tools", ())) for m in chat.messages] == [[], ["n__b", "n__c"], []]
    assert json.dumps(chat.callable_tools).count("Maps.") == 1


def test_a_configuration_update_holds_from_then_on_and_leaves_the_prefix_alone():
    tools = [function("a"), namespace("n", function("b"), function("c"))]
    whole = {"type": "namespace", "name": "n"}

    def allowed(*changes):
        chat = chat_of(HI, *(update(tools=change) for change in changes), tools=tools)
        assert names(chat.tools) == ["a", "n__b", "n__c"]
        chosen = chat.tool_choice.names
        return set(names(chat.callable_tools) if chosen is None else chosen)

    assert allowed({"remove": [whole], "add": [{"definition": function("d")}]}) == {"a", "d"}
    back = {"add": [{"reference": function("c", namespace="n")}]}
    assert allowed({"remove": [whole]}, back) == {"a", "n__c"}
    assert allowed({"replace": [{"reference": whole}]}) == {"n__b", "n__c"}
    assert allowed({"replace": []}) == set()

    changes = update(reasoning={"effort": "high"}), HI, update(text={"format": SCHEMA})
    request = request_of(*changes, reasoning={"effort": "none"})
    assert (request.prompt.thinking, request.prompt.effort) == (True, "high")
    assert request.format.field == "input[2].text.format.schema"
    assert len(request.prompt.messages) == 1


def test_references_to_a_large_namespace_cannot_multiply_the_work():
    large = namespace("n", *(function(f"f{index}") for index in range(1000)))
    removal = update(tools={"remove": [{"type": "namespace", "name": "n"}] * 100})
    with pytest.raises(RequestError, match="changes its tools more than"):
        request_of(HI, removal, tools=[large])


def test_past_items_of_hosted_tools_are_text_within_their_turn():
    items = [
        {"type": "web_search_call", "action": {"type": "search", "query": "herons"}},
        {"type": "mcp_call", "name": "count", "arguments": "{}", "output": "seven"},
        {"type": "code_interpreter_call", "code": "3+4", "outputs": [{"logs": "7!"}]},
        {"type": "image_generation_call", "result": "AAAA", "revised_prompt": "a lake"},
        {"role": "assistant", "content": "Found."},
        {"type": "computer_call_output", "output": {"image_url": "data:,BBBB"}},
    ]
    chat = chat_of(HI, *items)
    _, reply, screenshot = chat.messages
    assert all(word in text_of(reply) for word in ("herons", "seven", "7!", "a lake", "Found."))
    assert "AAAA" not in text_of(reply) and "BBBB" not in text_of(screenshot)
    assert [image.url[-4:] for image in chat.images] == ["AAAA", "BBBB"]


def test_every_type_of_item_in_the_sdk_is_known():
    def literals(hint):
        return [hint] if isinstance(hint, str) else [x for a in get_args(hint) for x in literals(a)]

    shapes = get_args(BetaResponseInputItemParam)
    kinds = {kind for shape in shapes for kind in literals(get_type_hints(shape)["type"])}
    assert len(kinds) > 30
    refused = set()
    for kind in kinds:
        try:
            request_of(HI, HI | {"type": kind, "name": "f", "call_id": "c"})
        except RequestError as error:
            refused.add(kind)
            assert error.field == "input[1]" and kind in error.message
    assert refused == {"item_reference", "compaction", "compaction_trigger"}


def test_every_field_in_the_sdk_is_read_or_refused_or_known_to_change_nothing():
    handled = {*ResponsesBody.__struct_fields__}
    handled |= {field.partition(".")[0] for field in ResponsesBody.unsupported.fields}
    assert get_type_hints(ResponseCreateParamsBase).keys() - handled == {
        *("access_programs", "background_options", "betas", "max_tool_calls", "user"),
        *("prompt_cache_retention", "safety_identifier", "storage_routing"),
    }


def test_files_and_audio_are_left_for_the_prompt_encoder_to_note_or_refuse():
    def file(data):
        return {"type": "input_file", "file_data": base64.b64encode(data).decode()}

    parts = [
        file(b"%PDF-1.4"),
        {"type": "input_audio", "audio_url": "data:,"},
        {"type": "input_image", "file_id": "f"},
        {"type": "input_smell"},
        {"type": "input_image", "image_url": "data:,"},
        file(b"plain"),
    ]
    result = {"type": "function_call_output", "call_id": "c", "output": parts}
    kinds = list(map(type, chat_of(result).messages[0]["content"]))
    assert kinds == [UnreadablePart] * 4 + [ImagePart, str]


def test_verbosity_is_asked_for_in_the_system_prompt():
    low, high = (chat_of(instructions="A", text={"verbosity": v}) for v in ("low", "high"))
    assert low.messages[0]["content"] == "A\n\nKeep your answers concise."
    assert high.messages[0]["content"] == "A\n\nGive detailed answers."


def test_a_namespace_is_described_even_if_its_first_tool_is_deferred():
    tools = namespace("n", function("a", defer_loading=True), function("b"), description="Maps.")
    assert "Maps." in json.dumps(chat_of(tools=[tools, SEARCH]).tools)


def test_only_an_unfinished_last_reply_is_continued():
    said = {"role": "assistant", "content": "One,"}
    cut = said | {"status": "incomplete"}
    thought = {"type": "reasoning", "content": "Hm", "status": "in_progress"}
    assert chat_of(HI, cut).continues and chat_of(HI, thought).continues
    assert chat_of(HI, said, continue_final_message=True).continues
    assert not chat_of(HI, said).continues and not chat_of(HI, cut, HI).continues
    resumed = chat_of(HI, cut, said | {"content": " two"})
    assert not resumed.continues and resumed.messages[1]["content"] == ["One, two"]


def test_the_extensions_of_vllm_and_sglang_are_honoured():
    request = request_of(
        seed=3,
        stop="x",
        logit_bias={"5": 2},
        min_tokens=4,
        stop_token_ids=[6],
        thinking_token_budget=7,
        structured_outputs={"choice": ["a"]},
        chat_template_kwargs={"enable_thinking": False},
    )
    assert (request.seed, request.stop, request.logit_bias) == (3, ["x"], {5: 2})
    assert (request.min_tokens, request.stop_tokens, request.thinking_budget) == (4, [6], 7)
    assert request.format.value == ["a"] and request.prompt.is_instant


@pytest.mark.parametrize("strict", [None, True, False])
def test_a_format_is_strict_unless_it_says_otherwise(strict):
    wanted = request_of(text={"format": SCHEMA | {"strict": strict}}).format
    assert (wanted.is_strict, wanted.may_be_cut) == (strict is not False, strict is not True)


def test_fields_that_ask_for_nothing_change_nothing():
    idle = {
        "store": True,
        "service_tier": "auto",
        "background": False,
        "context_management": [],
        "multi_agent": {"enabled": False},
        "reasoning": {"mode": "standard", "context": "auto"},
        "text": {"verbosity": "medium", "format": {"type": "text"}},
        "tools": [{"type": "web_search", "external_web_access": True}],
        "include": ["reasoning.encrypted_content"],
        "max_tool_calls": 1,
        "image": {"context_compression": "auto"},
        "client_metadata": {"turn_id": "t"},
    }
    assert request_of(**idle) == request_of()


REFUSED = {
    "input[0].type": {"input": [{"type": "telepathy_call"}]},
    "input[0]": {"input": [{"id": "msg_1"}]},
    "input[0].content[0].type": {"input": [HI | {"content": [{"text": "a"}]}]},
    "input[0].tools.remove[0]": {"input": [update(tools={"remove": [function("f")]})]},
    "tools[0].type": {"tools": [{"type": "file_search"}]},
    "tools[0].tools[0].type": {"tools": [namespace("n", {"type": "mcp"})]},
    "tools[0].environment": {"tools": [{"type": "shell", "environment": {"type": "container"}}]},
    "tools[0].allowed_callers": {"tools": [function("f", allowed_callers=["programmatic"])]},
    "context_management": {"context_management": [{"type": "compaction"}]},
    "multi_agent.enabled": {"multi_agent": {"enabled": True}},
    "moderation": {"moderation": {"model": "m"}},
    "reasoning.mode": {"reasoning": {"mode": "pro"}},
    "reasoning.experimental": {"reasoning": {"experimental": {"persistent": {"deadline": "24h"}}}},
    "previous_input_messages": {"previous_input_messages": [HI]},
    "image.context_compression": {"image": {"context_compression": "enabled"}},
    "reasoning.max_tokens": {"reasoning": {"max_tokens": 100}},
    "reasoning.enabled": {"reasoning": {"enabled": False}},
    "thinking": {"thinking": False},
    "n": {"n": 2},
    "continue_final_message": {"continue_final_message": True},
    "structured_outputs.regex": {"text": {"format": SCHEMA}, "structured_outputs": {"regex": "a"}},
}


@pytest.mark.parametrize("field", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(field):
    with pytest.raises(RequestError) as refusal:
        request_of(**REFUSED[field])
    assert (refusal.value.problem.status, refusal.value.field) == (400, field)
