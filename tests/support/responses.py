"""Clients and checks for stored and background responses."""

import json
import re

import openai
import pydantic
from openai.types.responses import ResponseStreamEvent

from tests.support.rig import impatient
from tests.support.scripted import ScriptedRig

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"type": "function", "name": "read", "parameters": PATH}
HELLO = {"model": "kimi", "max_output_tokens": 400, "input": "hi"}
_EVENTS = pydantic.TypeAdapter(list[ResponseStreamEvent])


def rig_on(spec, location=None, **settings):
    return ScriptedRig(impatient(spec), {"database": location} | settings, draft_tokens=0)


def client_of(http, key="any"):
    return openai.AsyncOpenAI(base_url=str(http.base_url.join("/v1")), api_key=key, max_retries=0)


def events_of(text):
    """The events of a stream, each checked against the SDK's types."""
    events = list(map(json.loads, re.findall("^data: (.*)\n\n", text, re.M)))
    _EVENTS.validate_python(events)
    return events


def check_whole(events):
    """The events are all of one response's, and add up to its last object."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for item in output:
        text = "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"])
        assert text == item.get("arguments") or text == item["content"][0]["text"]
