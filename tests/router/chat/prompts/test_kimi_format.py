import json

import pytest
from msgspec.structs import replace

from baton.errors import SetupError
from cluster.config import Model
from cluster.planning.models import resolve_model
from router.chat.prompt_encoder import PromptEncoder
from router.errors import RequestError
from tests.router.fixtures import FIRST_CONTROL, IDS, byte_kimi, client, encode, spell
from tests.support.images import user

OPENING = "«<|im_assistant|>»assistant«<|im_middle|>»«<think>»"
CALL = {"id": "functions.f:0", "function": {"name": "f", "arguments": {"a": "é", "b": 1}}}
HISTORY = [
    {"role": "assistant", "content": None, "reasoning_content": "R1", "tool_calls": [CALL]},
    {"role": "assistant", "content": "done", "reasoning_content": "R2"},
    {"role": "assistant", "content": None, "reasoning": "R3", "tool_calls": [CALL]},
    user("more"),
]


@pytest.fixture(scope="module")
def encoder(byte_spec):
    return PromptEncoder(byte_spec)


def text(encoder, *messages, **fields):
    return spell(encoder, encode(encoder, *messages, **fields).tokens)


async def test_moonshots_requests_give_exactly_their_tokens(shared_kimi):
    spec = resolve_model(Model(source=str(shared_kimi / "tiny"), random_weights=True))
    cases = list(map(json.loads, (shared_kimi / "prompts.jsonl").read_bytes().splitlines()))
    assert len(cases) == 113
    async with client(spec) as http:
        for case in cases:
            for body in (case["request"], {"prompt": case["prompt"]}):
                reply = await http.post("/tokenize", json=body)
                assert reply.json().get("tokens") == case["tokens"], case["id"]
        for run in ("a", " ", "\n", "世"):  # uncut, these overflow tiktoken's matcher
            reply = await http.post("/tokenize", json={"prompt": run * 1_100_000 + "x"})
            assert reply.status_code == 200


def test_control_ids_follow_the_ranks_and_only_special_ones_are_hidden(encoder):
    tokenizer = encoder.tokenizer
    tokens = tokenizer.encode(f"<think>ab<|im_end|><|reserved_token_{FIRST_CONTROL}|></think>")
    assert tokens == [IDS["<think>"], 256, IDS["<|im_end|>"], FIRST_CONTROL, IDS["</think>"]]
    assert b"".join(map(tokenizer.visible_piece, [*tokens, 511])) == b"<think>ab</think>"


@pytest.mark.parametrize(("start", "run"), [(" ", "a"), ("x", " ")])
def test_long_runs_are_cut_where_moonshot_cuts_them(encoder, monkeypatch, start, run):
    pieces, whole = [], start + run * 60_000
    monkeypatch.setattr(
        encoder.tokenizer._encoding, "encode_ordinary", lambda t: pieces.append(t) or []
    )
    encoder.tokenizer.encode(whole)
    assert pieces == [whole[:25_001], whole[25_001:50_001], whole[50_001:]]


def test_long_text_is_cut_every_400_000_characters(encoder):
    before = "x\n" * 199_999
    assert encoder.tokenizer.encode(before + "ab")[-1:] == [256]
    assert encoder.tokenizer.encode(before + "\nab")[-2:] == list(b"ab")


def test_every_kind_of_message_has_its_form(encoder):
    messages = [
        {"role": "developer", "content": " rules "},
        user("one ", "two") | {"name": "ann"},
        HISTORY[0],
        {"role": "tool", "tool_call_id": "functions.f:0", "content": "7"},
    ]
    assert text(encoder, *messages) == (
        "«<|im_system|>»system«<|im_middle|>» rules «<|im_end|>»"
        "«<|im_user|>»ann«<|im_middle|>»one two«<|im_end|>»"
        f"{OPENING}R1«</think>»«<|tool_calls_section_begin|>»«<|tool_call_begin|>»functions.f:0"
        '«<|tool_call_argument_begin|>»{"a": "é", "b": 1}«<|tool_call_end|>»'
        "«<|tool_calls_section_end|>»«<|im_end|>»"
        f"«<|im_system|>»tool«<|im_middle|>»## Return of functions.f:0\n7«<|im_end|>»{OPENING}"
    )


@pytest.mark.parametrize(
    ("fields", "kept", "is_instant"),
    [
        ({}, ["R3"], False),
        ({"thinking": {"type": "enabled"}}, ["R3"], False),
        ({"chat_template_kwargs": {"preserve_thinking": True}}, ["R1", "R2", "R3"], False),
        ({"chat_template_kwargs": {"thinking": False, "preserve_thinking": True}}, [], True),
        ({"chat_template_kwargs": {"enable_thinking": False}}, [], True),
        ({"thinking": {"type": "disabled"}}, [], True),
    ],
)
def test_reasoning_is_kept_since_the_last_answer_unless_told_otherwise(
    encoder, fields, kept, is_instant
):
    prompt = text(encoder, *HISTORY, **fields)
    assert [mark for mark in ("R1", "R2", "R3") if mark in prompt] == kept
    assert prompt.endswith(OPENING + "«</think>»" * is_instant)


def test_a_stretch_of_text_is_encoded_in_one_piece(encoder):
    assert 256 in encode(encoder, user("a", "b")).tokens


@pytest.mark.parametrize("template", [None, "{{ tools }}{{ tools_ts_str }}{{ messages }}<think>"])
def test_special_tokens_typed_anywhere_stay_text(tiny, tmp_path, template):
    spec = byte_kimi(tiny, tmp_path, "kimi_k2", None, chat_template=template)
    encoder = PromptEncoder(replace(spec, tool_format="kimi"))

    def everywhere(typed):
        schema = {"properties": {typed: {"enum": [typed], "description": typed}}}
        tool = {"name": typed, "description": typed, "parameters": schema}
        call = {"id": typed, "function": {"name": typed, "arguments": typed}}
        return text(
            encoder,
            user(typed, typed[:3], typed[3:]) | {"name": typed},
            {"role": "assistant", "reasoning_content": typed, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": typed, "content": typed},
            tools=[{"type": "function", "function": tool}],
        )

    for typed in IDS:
        assert everywhere(typed) == everywhere("harmless").replace("harmless", typed)


def test_only_another_family_uses_a_template_with_kimis_tokenizer(tiny, tmp_path):
    template = "<|im_user|>{{ messages[0].content }}{{ tools | tojson }}{{ tools_ts_str }}"
    tools = [{"type": "function", "function": {"name": "f"}}]
    spec = byte_kimi(tiny, tmp_path, "kimi_k2", None, chat_template=template)
    k2 = PromptEncoder(replace(spec, tool_format="kimi"))
    assert text(k2, user("a", "b"), tools=tools) == (
        '«<|im_user|>»ab[{"function": {"name": "f"}, "type": "function"}]'
        "# Tools\n\n## functions\nnamespace functions {\ntype f = (_: {}) => any;\n}\n"
    )
    k25 = PromptEncoder(byte_kimi(tiny, tmp_path, chat_template=template))
    assert text(k25, user("a"), tools=tools).startswith("«<|im_system|>»tool_declare«")


@pytest.mark.parametrize("call", [{}, {"id": 5, "function": {}}, {"id": "a", "function": "f"}])
def test_a_malformed_call_in_history_is_named(encoder, call):
    with pytest.raises(RequestError) as refusal:
        encode(encoder, user("hi"), {"role": "assistant", "tool_calls": [call]})
    assert refusal.value.field.startswith("messages[1].tool_calls[0]")


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        ("tiktoken.model", lambda data: data[:-5], "tiktoken.model should have a token in base64"),
        ("tiktoken.model", lambda data: data[7:], "tiktoken.model should have a token in base64"),
        ("tiktoken.model", lambda data: b"eHk=" + data[4:], "a token for every byte"),
        ("tiktoken.model", lambda data: data.rsplit(b"\n", 2)[0] + b"\nYWI= 258", "no token twice"),
        ("tokenizer_config.json", lambda data: b"{}", "added_tokens_decoder"),
        ("tokenizer_config.json", lambda data: data.replace(b"260", b"60"), "ids from 259"),
        ("tokenizer_config.json", lambda data: data.replace(b"im_user", b"x"), "im_user"),
    ],
)
def test_broken_tokenizer_files_are_refused_at_start(tiny, tmp_path, name, damage, complaint):
    spec = byte_kimi(tiny, tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(SetupError, match=complaint):
        PromptEncoder(spec)
