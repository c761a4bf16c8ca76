import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from router.chat.prompts.kimi_tools import declare_tools
from tests.router.fixtures import client
from tests.support.images import user

HEAD, TAIL = "# Tools\n\n## functions\nnamespace functions {\n", "\n}\n"
TEXT = {"type": "string"}


def tool(parameters, **rest):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **rest}}


def nested(schema, depth):
    for _ in range(depth):
        schema = {"type": "object", "properties": {"x": schema}}
    return schema


def test_fields_are_ordered_and_commented():
    properties = {
        "zone": TEXT | {"description": "One\n\nTwo", "pattern": "^a", "maxLength": 3, "minimum": 1},
        "rows": {"type": "array", "minItems": 1, "items": {"type": "integer", "maximum": 9}},
        "loud": {"type": "boolean", "default": False},
        "mode": {"type": "string", "enum": ["é", None], "default": "é", "maxLength": 1},
        "more": {"type": "object", "additionalProperties": TEXT, "default": {"b": "", "a": ""}},
    }
    schema = {"properties": properties, "required": ["zone"], "additionalProperties": False}
    tools = [tool(schema, description="Does it"), {"type": "custom"}, tool(None, name="g")]
    assert declare_tools(tools) == HEAD + (
        "// Does it\n"
        "type f = (_: {\n"
        "  // One\n\n  // Two\n  // maxLength: 3, pattern: ^a\n  zone: string,\n"
        "  // Default: False\n  loud?: boolean,\n"
        '  // Default: "é"\n  mode?: "é" | None,\n'
        '  // Default: {"a": "", "b": ""}\n  more?: {\n    [k: string]: string\n  },\n'
        "  // minItems: 1\n  rows?: Array<\n    // maximum: 9\n    number\n  >,\n"
        "  [k: string]: never\n"
        "}) => any;\n"
        "type g = (_: {}) => any;"
    ) + TAIL  # fmt: skip


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        (True, "any"),
        (False, "null"),
        ({}, "any"),
        ({"type": "array"}, "Array<any>"),
        ({"type": ["object", "array", "integer"]}, "{} | Array<any> | number"),
        ({"anyOf": [TEXT | {"description": "lost"}, {"enum": [True, 1.5]}]}, "string | True | 1.5"),
        ({"type": ["null", "integer"], "enum": [1, None]}, "1 | None"),
    ],
)
def test_each_json_schema_type_has_its_typescript_form(schema, written):
    expected = f"{HEAD}type f = (_: {{\n  x?: {written}\n}}) => any;{TAIL}"
    assert declare_tools([tool(nested(schema, 1))]) == expected


def test_references_are_named_and_never_followed():
    schema = {
        "$defs": {"Loop": {"$ref": "#/$defs/Loop", "description": "Endless"}},
        "properties": {"b": {"$ref": "#"}, "a": {"$ref": "#/$defs/Loop"}},
        "required": ["b"],
        "additionalProperties": True,
    }
    assert declare_tools([tool(schema), tool({})]) == HEAD + (
        "interface parameters {\n  a?: Loop,\n  b: parameters\n}\n"
        "// Endless\ninterface Loop Loop\n"
        "type f = (_: parameters) => any;\n"
        "type f = (_: {}) => any;"
    ) + TAIL  # fmt: skip


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [TEXT]},
        {"description": "é"},
        {"$ref": "#/definitions/A"},
        {"$ref": "#/$defs/Missing"},
        {"type": "string", "enum": [1]},
        {"type": ["string", "integer"], "enum": ["a"]},
        {"type": "array", "items": [TEXT]},
        nested(TEXT | {"description": "a\n" * 200_000}, 25),  # indenting would multiply it by 28
    ],
)
def test_one_unwritable_schema_makes_all_tools_json(schema):
    tools = [tool({}), tool(nested(schema, 1))]
    expected = json.dumps(tools, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    assert declare_tools(tools) == expected


KEYS = st.sampled_from(
    "type properties required items enum anyOf $ref $defs default description minimum "  # noqa: SIM905
    "additionalProperties x".split()
)
LEAVES = st.sampled_from([None, True, 0, 1.5, "object", "array", "string", "#", "#/$defs/x", "x"])
ANYTHING = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=12
)


@settings(max_examples=300)
@given(ANYTHING)
def test_any_value_in_any_place_is_written_or_falls_back(value):
    shapes = [{"type": kind} | value for kind in ("object", "array") if isinstance(value, dict)]
    for tools in (
        [{"type": "function", "function": value}],
        [tool(value, description=value)],
        *([tool(nested(schema, 1))] for schema in (value, *shapes)),
    ):
        written = declare_tools(tools)
        assert written.startswith(HEAD) or json.loads(written) == tools


async def test_tools_are_declared_even_when_none_may_be_called(byte_spec):
    body = {"messages": [user("hi")], "tools": [tool({})]}
    async with client(byte_spec) as http:

        async def count(**changes):
            return (await http.post("/tokenize", json=body | changes)).json()["count"]

        assert await count(tool_choice="none") == await count() > await count(tools=[])
        for path, tools in (
            ("/v1/chat/completions", body["tools"] * 2),
            ("/tokenize", [tool(nested(TEXT, 100))]),
            ("/tokenize", ["f"]),
        ):
            reply = await http.post(path, json=body | {"tools": tools})
            assert (reply.status_code, reply.json()["error"]["param"][:5]) == (400, "tools")


@pytest.mark.slow
async def test_granites_template_gets_tools_as_in_transformers(granite):
    messages = [{"role": "user", "content": "Weather in Zürich?"}]
    tools = [tool(nested(TEXT, 1), description="Looks <it> up")]
    oracle = AutoTokenizer.from_pretrained(granite.folder)
    expected = oracle.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
    assert "Looks <it> up" in oracle.decode(expected["input_ids"])
    async with client(granite) as http:
        reply = await http.post("/tokenize", json={"messages": messages, "tools": tools})
    assert reply.json()["tokens"] == expected["input_ids"]
