"""By default, a response's items give the prompt that the model's template gives for that chat."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from router.api.http.parsing import parse
from router.api.responses.bodies import ResponsesBody
from router.chat.prompt_encoder import PromptEncoder
from tests.support.families import ARGUMENTS, FAMILIES, JSON, TOOLS, with_template

CALL = "functions.read:0"


def prompt_of(encoder, items, **fields):
    tools = [{"type": "function"} | tool["function"] for tool in TOOLS]
    body = {"input": items, "tools": tools, "include": ["reasoning.encrypted_content"]} | fields
    chat = parse(json.dumps(body).encode(), ResponsesBody).request().prompt
    return encoder.encode(chat, "input").tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loop_after_an_answer_equals_that_of_transformers(tiny, tmp_path, name):
    family = FAMILIES[name]
    encoder = PromptEncoder(with_template(tiny, tmp_path, family.template, family.tokens))
    oracle = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    oracle.chat_template = family.template
    first, second = ({"role": "user", "content": text} for text in ("Hi", "More"))
    items = [
        first,
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Old"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Yo"}]},
        second,
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "New"}]},
        {"type": "function_call", "call_id": CALL, "name": "read", "arguments": JSON},
        {"type": "function_call_output", "call_id": CALL, "output": "ok"},
    ]
    arguments = JSON if family.format.startswith("deepseek") else ARGUMENTS
    call = {"id": CALL, "type": "function", "function": {"name": "read", "arguments": arguments}}
    chat = [
        {"role": "system", "content": "Be brief."},
        first,
        {"role": "assistant", "content": "Yo", "reasoning_content": "Old"},
        second,
        {"role": "assistant", "content": "", "reasoning_content": "New", "tool_calls": [call]},
        {"role": "tool", "content": "ok", "tool_call_id": CALL},
    ]
    expected = oracle.apply_chat_template(chat, tools=TOOLS, add_generation_prompt=True)
    assert prompt_of(encoder, items, instructions="Be brief.") == expected["input_ids"]
