"""Reasoning and tools on real weights, through a prefill and a decode worker."""

import json

import openai
import pytest

from tests.support.server import PATIENT, Server

MODEL = "HuggingFaceTB/SmolLM3-3B"
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
BUDGET = 200


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_smollm3_thinks_calls_a_tool_and_answers_from_its_result(tmp_path):
    # With INT8, the two workers' weights take 7 GiB in all.
    flags = ["--quantize", "int8", "--kv-memory", "256MiB", "--max-context", 2048]
    with Server(tmp_path, MODEL, *flags, "--ttft-target", PATIENT) as server:
        assert "calls tools in the hermes format" in server.output
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", timeout=1500)
        messages = [
            {"role": "system", "content": "You are a helpful assistant. Think briefly."},
            {"role": "user", "content": "What is the weather in Oslo right now?"},
        ]
        ask = {
            "model": MODEL,
            "messages": messages,
            "tools": [{"type": "function", "function": WEATHER}],
            "temperature": 0,
            "max_tokens": BUDGET + 80,
            "extra_body": {"thinking": {"budget_tokens": BUDGET, "keep": "all"}},
        }
        raw = client.chat.completions.with_raw_response.create(**ask)
        first = raw.parse()
        message = first.choices[0].message
        print(message, first.usage)
        assert raw.headers["x-baton-prefill"] != "local"
        assert "Oslo" in message.reasoning_content
        assert first.choices[0].finish_reason == "tool_calls"
        (call,) = message.tool_calls
        assert call.function.name == "get_weather"
        assert json.loads(call.function.arguments) == {"city": "Oslo"}

        result = '{"city": "Oslo", "temperature_celsius": 17, "sky": "foggy"}'
        messages.append(message.model_dump(exclude_none=True))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        with client.chat.completions.stream(
            **ask, stream_options={"include_usage": True}
        ) as chunks:
            second = chunks.get_final_completion()
        answer = second.choices[0].message
        print(answer, second.usage)
        assert second.choices[0].finish_reason == "stop"
        assert "17" in answer.content
        assert "fog" in answer.content.lower()
        assert "think>" not in answer.content
        # The reasoning was kept, so it is cached too, up to any tag that it names.
        assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens
