"""DeepSeek-V3.2's built-in template, SmolLM3's switches, Qwen's images, and levels of effort."""
# ruff: noqa: RUF001

import pytest

from baton.hub.model_dir import DEEPSEEK_ENCODING
from cluster.config import Model
from cluster.planning.models import resolve_model
from router.chat.prompt_encoder import PromptEncoder
from router.errors import RequestError
from router.request import Chat, ImagePart, Request, ToolChoice
from tests.router.fixtures import spell
from tests.support.chats import ASK, assistant, generate, prompt, tool_result
from tests.support.families import (
    ARGUMENTS,
    FAMILIES,
    JSON,
    TOOLS,
    with_template,
    write_deepseek_v32,
    write_smollm3_chat,
)
from tests.support.models import TEMPLATE
from tests.support.qwen3_5 import write_qwen3_5

CALLS, PARSED = [("read", JSON), ("read_all", "{}")], [("read", ARGUMENTS), ("read_all", {})]
RESULTS = tool_result("functions.read:0", "A"), tool_result("functions.read_all:1", "B")
MORE = {"role": "user", "content": "More"}
EOS = "<｜end▁of▁sentence｜>"


def system(text):
    return {"role": "system", "content": text}


@pytest.fixture
def deepseek(tiny, tmp_path):
    return PromptEncoder(write_deepseek_v32(tiny, tmp_path))


@pytest.fixture
def smollm3(tiny, tmp_path):
    return PromptEncoder(write_smollm3_chat(tiny, tmp_path))


@pytest.mark.parametrize("thinking", [True, False, None])
def test_deepseeks_tool_loop_renders_as_it_was_generated(deepseek, thinking):
    settings, tag = {"tools": TOOLS, "thinking": thinking}, "<think>" if thinking else "</think>"
    first = prompt(deepseek, system("Be brief."), ASK, **settings)
    assert first.startswith("<|start|>Be brief.\n\n## Tools\n")
    assert first.endswith(
        f'}}\n{{"name": "read_all"}}\n</functions>\n<｜User｜>Hi<｜Assistant｜>{tag}'
    )
    reasoning = "Hm" if thinking else ""
    calls = FAMILIES["deepseek-v3.2"].calls_text.replace('read_all">', 'read_all">\n')
    text = ("Hm</think>" if thinking else "") + "Reading." + calls
    assert generate(deepseek, text, Chat([ASK], **settings)) == (reasoning, "Reading.", PARSED)
    history = system("Be brief."), ASK, assistant("Reading.", "Hm", CALLS), *RESULTS
    assert prompt(deepseek, *history, **settings) == (
        f"{first}{text}{EOS}\n\n<function_results>\n<result>A</result>\n<result>B</result>"
        f"\n</function_results>\n\n{tag}"
    )


def test_deepseek_drops_reasoning_at_a_users_message_unless_it_is_kept(deepseek):
    history = ASK, assistant("Yo", "Hm"), system("Later"), MORE
    for keeps, written in [(None, "</think>"), (True, "<think>Hm</think>")]:
        assert prompt(deepseek, *history, thinking=True, keeps_reasoning=keeps) == (
            f"<|start|><｜User｜>Hi<｜Assistant｜>{written}Yo{EOS}"
            "<｜User｜>Later\n\nMore<｜Assistant｜><think>"
        )
    begun = prompt(deepseek, ASK, assistant("One, ", "Hm"), thinking=True, continues=True)
    assert begun.endswith("<｜Assistant｜><think>Hm</think>One, ")


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(
    "content", ["<think>Hm</think>Yo", "\n<think>Hm</think>Yo", "Hm</think>Yo"]
)
def test_deepseek_finds_reasoning_that_was_left_in_the_content(deepseek, content, thinking):
    for calls, rest, settings in [
        ((), [MORE], {}),
        ((), [MORE], {"keeps_reasoning": True}),
        ((), [], {"continues": True}),
        (CALLS, RESULTS, {}),
    ]:
        inline, apart = (
            prompt(deepseek, ASK, message, *rest, thinking=thinking, **settings)
            for message in (assistant(content, None, calls), assistant("Yo", "Hm", calls))
        )
        assert inline == apart


def test_deepseeks_own_tool_instructions_are_read_and_not_run(tiny, tmp_path):
    spec, path = write_deepseek_v32(tiny, tmp_path), tmp_path / DEEPSEEK_ENCODING
    path.parent.mkdir()
    text = 'Write "<{dsml_token}x>" {{ 1 }} %}\n{tool_schemas}\n{thinking_start_token}.'
    path.write_text(f'raise SystemExit\nTOOLS_SYSTEM_TEMPLATE = """{text}"""\nother = """x"""\n')
    encoder = PromptEncoder(spec)
    assert spell(encoder, encoder.encode(Chat([ASK], tools=TOOLS[1:]), "").tokens).startswith(
        '«<|start|>»\n\nWrite "<«｜DSML｜»x>" {{ 1 }} %}\n{"name": "read_all"}\n«<think>».'
    )


def test_deepseeks_tokens_stay_text_when_typed(deepseek):
    def controls(text):
        calls = assistant("", text, [("read", f'{{"{text}": "{text}"}}')])
        history = [system(text), ASK | {"content": text}, calls, tool_result("", text)]
        chat = Chat(history, tools=[{"function": {"name": text}}], thinking=True)
        return [token for token in deepseek.encode(chat, "messages").tokens if token >= 256]

    assert controls("".join(deepseek.tokenizer.control_tokens)) == controls("x")


def test_smollm3_is_shown_its_past_calls(smollm3):
    assert smollm3.describe_tools() == "calls tools in the hermes format"
    calls = "Reading." + FAMILIES["qwen3"].calls_text
    text = f"<think>\nHm\n</think>\n{calls}"
    assert generate(smollm3, text, Chat([ASK], tools=TOOLS)) == ("Hm", "Reading.", PARSED)
    first, history = prompt(smollm3, ASK, tools=TOOLS), [assistant("Reading.", "Hm", CALLS)]
    for keeps, written in [(None, calls), (True, text)]:
        later = prompt(smollm3, ASK, *history, *RESULTS, tools=TOOLS, keeps_reasoning=keeps)
        assert later.startswith(f"{first}{written}<|end|><|start|>user\nA<|end|>")


def test_reasoning_may_name_the_tags_of_a_call(smollm3):
    thought, calls = "I'll use <tool_call></tool_call> tags.", FAMILIES["qwen3"].calls_text
    for choice in (ToolChoice("auto"), ToolChoice("required")):
        chat = Chat([ASK], tools=TOOLS, tool_choice=choice)
        text = f"<think>\n{thought}\n</think>{calls}"
        assert generate(smollm3, text, chat) == (thought, "", PARSED)
        assert generate(smollm3, text.replace("tags", "<|start|>"), chat) is None


def test_smollm3s_system_message_switches_thinking_and_off_wins(smollm3):
    def reply_spec(text, **settings):
        chat = Chat([system(text), ASK], **settings)
        return smollm3.reply_spec(Request(prompt=chat, prompt_field=""), smollm3.encode(chat, ""))

    think, call = map(smollm3.tokenizer.control_tokens.get, ("<think>", "<tool_call>"))
    assert reply_spec("/think").reasoning
    assert not reply_spec("Be brief. /no_think", thinking=True).reasoning
    assert reply_spec("/think", thinking=False).suppressed == (think, call)
    assert reply_spec("", variables={"xml_tools": TOOLS}).suppressed == ()


def test_a_switch_that_the_template_deletes_cannot_form_a_special_token(smollm3):
    def spelled(text):
        return spell(smollm3, smollm3.encode(Chat([system(text), ASK]), "").tokens)

    assert spelled("Be brief. /think").startswith("«<|start|>»system\nBe brief.«<|end|>»")
    assert spelled("a<|e/thinknd|>b").startswith("«<|start|>»system\na<|end|>b«<|end|>»")
    assert spelled("<|e/th/no_thinkinknd|>").count("«<|end|>»") == 2


def test_qwen_saved_with_its_vision_tower_refuses_a_new_image(tmp_path):
    write_qwen3_5(tmp_path, whole=True)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    encoder = PromptEncoder(resolve_model(Model(source=str(tmp_path), name="qwen")))
    shown = ASK | {"content": ["See", ImagePart("data:,")]}
    with pytest.raises(RequestError, match="qwen takes only text, not images"):
        prompt(encoder, shown)
    assert "this model reads only text" in prompt(encoder, shown, assistant("No."), MORE)


REFUSING = """{% set own = reasoning_effort or 'xhigh' %}
{{- raise_exception('no') if own not in ('low', 'medium', 'xhigh') else own }}"""
FALLING_BACK = "{{ (reasoning_effort if reasoning_effort in ('low', 'high') else 'max') | title }}"


@pytest.mark.parametrize(
    ("head", "shown"),
    [
        (REFUSING, "low low medium xhigh xhigh xhigh"),  # Qwen3.8
        (FALLING_BACK, "Low Low High High Max Max"),  # GLM-5.3
        ("{{ 'Harder' if reasoning_effort == 'max' else '-' }}", "- - - - - Harder"),
        ("{{ reasoning_effort }}", "minimal low medium high xhigh max"),
    ],
)
def test_a_template_is_given_the_nearest_effort_that_it_knows(tiny, tmp_path, head, shown):
    encoder = PromptEncoder(with_template(tiny, tmp_path, head + TEMPLATE))
    efforts = ("minimal", "low", "medium", "high", "xhigh", "max")
    assert [prompt(encoder, ASK, effort=e).partition("<")[0] for e in efforts] == shown.split()
