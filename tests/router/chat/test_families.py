"""Each family's prompts, grammar and parser, from the template alone and with no workers."""

import json
from typing import get_args

import pytest
from llguidance import LLMatcher
from transformers import PreTrainedTokenizerFast

from baton.tool_format_names import ToolFormatName
from router.chat.prompt_encoder import PromptEncoder
from router.chat.tool_formats import GENERIC, HARMONY, TOOL_FORMATS
from router.errors import RequestError
from router.request import Chat, Delta, OutputFormat, Request, ToolChoice
from tests.router.fixtures import spell
from tests.support.chats import ASK, assistant, generate, prompt, tool_result
from tests.support.families import ARGUMENTS, FAMILIES, JSON, LLAMA, TOOLS, with_template
from tests.support.models import TEMPLATE

CALLS = [("read", ARGUMENTS), ("read_all", {})]
REASONING = [name for name, family in FAMILIES.items() if family.opening]


TEXT_CALLS = [("read", JSON), ("read_all", "{}")]
RESULTS = [tool_result("functions.read:0"), tool_result("functions.read_all:1")]


@pytest.fixture
def load(tiny, tmp_path):
    return lambda family, **options: PromptEncoder(family.write(tiny, tmp_path, **options))


@pytest.mark.parametrize("with_tokens", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_reply_is_allowed_parsed_and_rendered_as_it_was_generated(
    load, name, with_tokens
):
    family = FAMILIES[name]
    encoder, settings = load(family, with_tokens=with_tokens), {"tools": TOOLS, "thinking": True}
    assert encoder.describe_tools() == f"calls tools in the {family.format} format"
    first, reasoning = prompt(encoder, ASK, **settings), "Hm <b>" if family.opening else ""
    text = family.reply(first, reasoning, "Reading <b>." + family.calls_text)
    chat = Chat([ASK], **settings)
    assert generate(encoder, text, chat) == (reasoning, "Reading <b>.", CALLS)
    history = ASK, assistant("Reading <b>.", reasoning, TEXT_CALLS), *RESULTS
    assert prompt(encoder, *history, **settings).startswith(first + text + "<|end|>")

    assert generate(encoder, text.replace("read_all", "erase"), chat) is None
    assert generate(encoder, text.replace("[1, 2]", "[1, null]"), chat) is None
    for mode, parallel in [("none", True), ("auto", False), ("required", True)]:
        choice = ToolChoice(mode, parallel=parallel)
        assert generate(encoder, text, Chat([ASK], tool_choice=choice, **settings)) is None


@pytest.mark.parametrize("with_tokens", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_format_and_tools_leave_the_choice_to_the_model(load, name, with_tokens):
    family = FAMILIES[name]
    encoder, chat = load(family, with_tokens=with_tokens), Chat([ASK], tools=TOOLS, thinking=True)
    first, reasoning = prompt(encoder, ASK, thinking=True), "Hm" if family.opening else ""
    wanted, answer = OutputFormat("json", None, "format"), '{"name": "<b>"}'
    for text, reply in [(answer, (answer, [])), (family.calls_text.lstrip("\n"), ("", CALLS))]:
        text = family.reply(first, reasoning, text)
        assert generate(encoder, text, chat, wanted) == (reasoning, *reply)
    assert generate(encoder, family.reply(first, reasoning, "No."), chat, wanted) is None


@pytest.mark.parametrize("name", FAMILIES)
def test_prompts_equal_those_of_transformers(load, tmp_path, name):
    family = FAMILIES[name]
    encoder = load(family)
    oracle = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    oracle.chat_template = family.template
    calls = TEXT_CALLS if family.format.startswith("deepseek") else CALLS
    more = {"role": "user", "content": "More"}

    def chats(calls):
        yield [{"role": "system", "content": "Be brief."}, ASK, assistant("Yo", "Hm"), more]
        yield [ASK, assistant("<think>Hmm.</think>Yo" if family.opening else "Yo"), more]
        yield [ASK, assistant("", "Hm", calls), *RESULTS]
        yield [ASK, assistant("One, two, ")]

    for ours, theirs in zip(chats(TEXT_CALLS), chats(calls), strict=True):
        for thinking in (None, True, False):
            continues = ours[-1]["role"] == "assistant"
            switches = dict.fromkeys(("thinking", "enable_thinking"), thinking)
            expected = oracle.apply_chat_template(
                theirs,
                tools=TOOLS,
                add_generation_prompt=not continues,
                continue_final_message=continues,
                **{} if thinking is None else switches,
            )
            chat = Chat(ours, tools=TOOLS, thinking=thinking, continues=continues)
            assert encoder.encode(chat, "messages").tokens == expected["input_ids"]


@pytest.mark.parametrize("name", REASONING)
def test_every_switch_turns_thinking_on_and_off(load, name):
    family = FAMILIES[name]
    encoder = load(family)
    for is_on in (True, False):
        for settings in (
            {"thinking": is_on},
            {"variables": {"thinking": is_on}},
            {"variables": {"enable_thinking": is_on}},
        ):
            first = prompt(encoder, ASK, **settings)
            assert first.rstrip().endswith("</think>") != is_on
            rest = family.gap * first.endswith("</think>") + "Yo"
            text = family.reply(first, "Hm", "Yo") if is_on else rest
            assert generate(encoder, text, Chat([ASK], **settings)) == ("Hm" * is_on, "Yo", [])


@pytest.mark.parametrize("name", REASONING)
def test_past_reasoning_is_kept_on_request_though_the_template_has_no_switch(load, name):
    family, more = FAMILIES[name], {"role": "user", "content": "More"}
    encoder, history = load(family), (ASK, assistant("Yo", "Hm"), more)
    first = prompt(encoder, ASK, thinking=True)
    assert "Hm" not in prompt(encoder, *history, thinking=True)
    chat = Chat(list(history), thinking=True, keeps_reasoning=True)
    expected = encoder.tokenizer.encode(first + family.reply(first, "Hm", "Yo<|end|>"))
    assert encoder.encode(chat, "messages").tokens[: len(expected)] == expected


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_an_unfinished_reply_goes_on_where_it_stopped(load, name):
    encoder = load(FAMILIES[name])
    for last in (assistant("", "So far"), assistant("<think>\nSo far")):
        assert prompt(encoder, ASK, last, continues=True).endswith("assistant\n<think>\nSo far")
        chat = Chat([ASK, last], continues=True)
        assert generate(encoder, "\nmore\n</think>\n\nYo", chat) == ("\nmore", "Yo", [])
    chat = Chat([ASK, assistant("One,", "Hm")], continues=True)
    assert generate(encoder, "\n two", chat) == ("", "\n two", [])
    with pytest.raises(RequestError, match="must end in an assistant's reply with no tool calls"):
        prompt(encoder, ASK, assistant("", None, TEXT_CALLS), continues=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_that_is_loaded_later_is_declared_there_and_can_be_called(load, name):
    family = FAMILIES[name]
    encoder, settings = load(family), {"tools": TOOLS[1:], "thinking": False}
    history = (
        ASK,
        assistant("", None, TEXT_CALLS[1:]),
        tool_result("functions.read_all:0", "Found."),
    )
    loaded = *history[:-1], history[-1] | {"tools": TOOLS}
    before = prompt(encoder, *history, **settings).partition("Found.")[0]
    head, _, tail = prompt(encoder, *loaded, **settings).partition("Found.")
    assert (head, '"name": "read"' in tail, "read_all" in tail) == (before, True, False)
    text = family.gap * tail.endswith("</think>") + "Ok" + family.calls_text
    assert generate(encoder, text, Chat(list(history), **settings)) is None
    assert generate(encoder, text, Chat(list(loaded), **settings))[2] == CALLS


@pytest.mark.parametrize("name", FAMILIES)
def test_markers_typed_in_a_call_stay_text_and_a_broken_past_call_is_accepted(load, name):
    family = FAMILIES[name]
    encoder = load(family)

    def controls(arguments):
        chat = Chat([ASK, assistant("", None, [("read", arguments)]), RESULTS[0]], tools=TOOLS)
        return [token for token in encoder.encode(chat, "messages").tokens if token >= 256]

    typed = json.dumps({"path": "<|end|>" + "".join(family.tokens)}, ensure_ascii=False)
    for arguments in (typed, '{"path": "\\u003c|end|>"}', '{"pa', '{"path": "\\ud83d"}', "[1]"):
        assert controls(arguments) == controls('{"path": "x"}')


@pytest.mark.parametrize("with_tokens", [True, False])
def test_llama_calls_only_by_a_declared_name_and_one_tool_at_a_time(load, with_tokens):
    encoder, chat = load(LLAMA, with_tokens=with_tokens), Chat([ASK], tools=TOOLS)
    assert encoder.tool_format.name == "llama3"
    typed = LLAMA.calls_text.replace("{", '{"type": "function", ', 1)
    tight = '{"name":"read","parameters":' + JSON + "}"
    pretty = "\n" + json.dumps({"name": "read", "parameters": ARGUMENTS}, indent=2)
    for text in (LLAMA.calls_text, "<|python_tag|>" + LLAMA.calls_text, typed, tight, pretty):
        assert generate(encoder, text, chat) == ("", "", CALLS[:1])
    for text in ('{"name": "read", "age": 3}', '{"name": "re', f"As in {LLAMA.calls_text}"):
        assert generate(encoder, text, chat) == ("", text, [])
    undeclared = pretty.replace('"read"', '"erase"')
    assert generate(encoder, undeclared, chat) == ("", undeclared, [])
    assert generate(encoder, pretty.replace('"path"', '"paths"'), chat) is None
    assert generate(encoder, '{"name": "read", "parameters": {}}', chat) is None
    results = (
        tool_result("functions.read_all:1", "second"),
        tool_result("functions.read:0", "first"),
    )
    assert (
        f"{LLAMA.calls_text}<|end|><|start|>tool\nfirst<|end|><|start|>assistant\n"
        '{"name": "read_all", "parameters": {}}<|end|><|start|>tool\nsecond'
    ) in prompt(encoder, ASK, assistant("", None, TEXT_CALLS), *results, tools=TOOLS)


def test_qwen_may_leave_out_its_first_tag_and_end_in_a_newline(load):
    family, chat = FAMILIES["qwen3.5"], Chat([ASK], tools=TOOLS, thinking=False)
    encoder, calls = load(family), family.calls_text.removeprefix("\n\n<tool_call>\n")
    assert generate(encoder, calls + "\n", chat) == ("", "", CALLS)
    assert generate(encoder, "Ok.\n\n" + calls, chat) == ("", "Ok.", CALLS)
    assert generate(encoder, "Write <function=f>.", chat) == ("", "Write <function=f>.", [])


@pytest.mark.parametrize(
    ("value", "is_clear"),
    [
        ("a</parameter>\n<parameter=other>\n5", False),
        ("a</parameter>\n</function>", False),
        ("<parameters>\n<parameter>a</parameter>\n</parameters>", True),
    ],
)
def test_a_qwen_string_that_may_have_swallowed_an_argument_is_an_error(load, value, is_clear):
    encoder, chat = load(FAMILIES["qwen3.5"]), Chat([ASK], tools=TOOLS, thinking=False)
    request = Request(prompt=chat, prompt_field="messages")
    processor = encoder.reply_spec(request, encoder.encode(chat, "messages")).new_processor()
    for token in encoder.tokenizer.encode(encoder.tool_format.render([("read", {"path": value})])):
        processor.push(token, Delta(0))
    unclear = "in its call of 'read', it is unclear where 'path' ends"
    assert processor.violation() == (None if is_clear else unclear)


def test_a_marker_out_of_place_is_sent_as_text(load):
    encoder, text = load(FAMILIES["qwen3"]), "It ends at </think> or </tool_call>."
    assert generate(encoder, text, Chat([ASK], thinking=False)) == ("", text, [])


UNKNOWN = "{{ tools }}{% for m in messages %}[CALLS]{{ m.tool_calls }}{{ m.content }}{% endfor %}"


def test_an_unknown_format_refuses_tools_until_one_is_named(tiny, tmp_path):
    encoder = PromptEncoder(with_template(tiny, tmp_path, UNKNOWN))
    assert prompt(encoder, ASK).endswith("Hi")
    with pytest.raises(RequestError, match=r"tiny cannot call tools, since .* `tool_format`"):
        prompt(encoder, ASK, tools=TOOLS)
    named = PromptEncoder(with_template(tiny, tmp_path, UNKNOWN, tool_format="qwen_xml"))
    assert (
        generate(named, "Ok" + FAMILIES["qwen3.5"].calls_text, Chat([ASK], tools=TOOLS))[2] == CALLS
    )
    glm = FAMILIES["glm-4.7"].template
    replaced = PromptEncoder(with_template(tiny, tmp_path, UNKNOWN, chat_template=glm))
    assert replaced.tool_format.name == "glm"


def test_the_cluster_file_can_name_every_format():
    formats = *TOOL_FORMATS, GENERIC, HARMONY
    assert set(get_args(ToolFormatName)) == {each.name for each in formats}


def test_tools_that_the_template_leaves_out_are_declared_in_its_own_format(tiny, tmp_path):
    family = FAMILIES["deepseek-v3.1"]
    template = family.template.replace("if tools", "if false")
    encoder = PromptEncoder(with_template(tiny, tmp_path, template, family.tokens))
    declared = spell(encoder, encoder.encode(Chat([ASK], tools=TOOLS), "messages").tokens)
    assert json.dumps(TOOLS[0]["function"]) in declared
    assert f"«{family.tokens[1]}»its name«{family.tokens[2]}»" in declared
    assert "<tool_call>" not in declared


@pytest.mark.parametrize("in_file", [False, True])
def test_the_template_named_tool_use_serves_chats_with_tools(tiny, tmp_path, in_file):
    source = FAMILIES["qwen3"].template.replace(
        "(tools | tojson)", "(tools[0].function.description + '!') ~ tools | tojson"
    )
    named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": source}]
    spec = with_template(tiny, tmp_path, None if in_file else named)
    if in_file:
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates/tool_use.jinja").write_text(source)
    encoder = PromptEncoder(spec)
    assert encoder.tool_format.name == "hermes"
    assert prompt(encoder, ASK, tools=TOOLS).startswith("<|start|>tools\n![")
    assert prompt(encoder, ASK, thinking=False).startswith("<|start|>user\nHi<|end|>")
    assert JSON in prompt(encoder, ASK, assistant("", None, TEXT_CALLS), *RESULTS)


@pytest.mark.parametrize(
    ("condition", "start"),
    [("not loop.first", "system\nA\n\nB<|end|><|start|>user\n"), ("true", "user\nA\n\nB\n\n")],
)
def test_system_messages_reach_a_template_that_would_refuse_them(tiny, tmp_path, condition, start):
    guard = f"{{{{ raise_exception('no') if m.role == 'system' and {condition} }}}}"
    template = TEMPLATE.replace("<|start|>", guard + "<|start|>", 1)
    a, b, c = ({"role": "system", "content": text} for text in "ABC")
    assert prompt(
        PromptEncoder(with_template(tiny, tmp_path, template)), a, b, ASK, assistant("Yo"), c, ASK
    ) == (
        f"<|start|>{start}Hi<|end|><|start|>assistant\nYo<|end|>"
        "<|start|>user\nC\n\nHi<|end|><|start|>assistant\n"
    )


@pytest.mark.slow
def test_granite_may_open_its_calls_in_three_ways(granite):
    encoder = PromptEncoder(granite)
    chat = Chat([{"role": "system", "content": "Be brief."}, ASK], tools=TOOLS)
    spec = encoder.reply_spec(Request(prompt=chat, prompt_field=""), encoder.encode(chat, ""))
    vocabulary = encoder.tokenizer.for_grammars(granite.architecture.vocab_size, [0])
    for opener in ("<|tool_call|>", "<tool_call>", "<function_call>"):
        tokens = encoder.tokenizer.encode(f'{opener}[{{"name": "read", "arguments": {JSON}}}]')
        assert LLMatcher(vocabulary, spec.grammar).validate_tokens(tokens) == len(tokens)
        processor, reply = spec.new_processor(), Delta(0)
        for token in tokens:
            processor.push(token, reply)
        assert (reply.text, [(c.name, c.arguments) for c in reply.calls]) == ("", TEXT_CALLS[:1])


@pytest.mark.parametrize("schema", [None, {"properties": {"nation": {"type": "string"}}}])
def test_llama_calls_in_its_trained_form_beside_a_json_format(load, schema):
    encoder, wanted = load(LLAMA), OutputFormat("json", schema, "format")
    for mode in ("auto", "required"):
        chat = Chat([ASK], tools=TOOLS, tool_choice=ToolChoice(mode))
        for text in (LLAMA.calls_text, json.dumps(json.loads(LLAMA.calls_text), indent=2)):
            assert generate(encoder, text, chat, wanted) == ("", "", CALLS[:1])
    for answer in ('{"nation": "x"}', '{"name": "read", "age": 3}', '{\n "name" : "ready"}', "{}"):
        assert generate(encoder, answer, Chat([ASK], tools=TOOLS), wanted) == ("", answer, [])


SYSTEM_TURNS = "{% for m in messages if m.role == 'system' %}BODY{% endfor %}"
OTHER_TURNS = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"


def test_a_template_that_keeps_one_system_message_is_given_all_of_them(tiny, tmp_path):
    last_only = SYSTEM_TURNS.replace("BODY", "{{ m.content if loop.last }}")
    encoder = PromptEncoder(with_template(tiny, tmp_path, last_only + OTHER_TURNS))
    one, two, three = ({"role": "system", "content": text} for text in ("One", "Two", "Three"))
    assert prompt(encoder, one, two, ASK, three) == "One\n\nTwo[Hi\n\nThree]"


def test_a_template_that_hoists_system_messages_does_not_hoist_loaded_tools(tiny, tmp_path):
    hoisting = SYSTEM_TURNS.replace("BODY", "{{ m.content }}")
    encoder = PromptEncoder(with_template(tiny, tmp_path, hoisting + OTHER_TURNS))
    history, later = (ASK, assistant("Yes"), ASK), {"role": "system", "content": "Later"}
    assert prompt(encoder, *history, later) == "Later[Hi][Yes][Hi]"
    assert prompt(encoder, *history, later | {"tools": TOOLS}).startswith("[Hi][Yes][Hi\n\nLater")


def test_special_tokens_that_overlap_stay_text(load):
    encoder = load(next(family for family in FAMILIES.values() if family.format == "dsml"))
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    (token,) = encoder.tokenizer.encode(f"{bar}DSML{bar}")
    typed = ASK | {"content": f"{bar}DSML" * 4 + bar}
    assert token not in encoder.encode(Chat([typed]), "messages").tokens
