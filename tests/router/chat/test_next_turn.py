"""The predicted start of a chat's next prompt, against the prompt that a client then sends."""

import shutil

import pytest

from router.chat.next_turn import NextTurnEncoder, Reply
from router.chat.prompt_encoder import PromptEncoder
from router.request import Call, Chat, Delta, custom_tool, past_call
from tests.support.families import FAMILIES, TOOLS, write_deepseek_v32, write_smollm3_chat
from tests.support.harmony import write_harmony

ASK, MORE = ({"role": "user", "content": text} for text in ("Check a.py", "NEXT"))
ANSWER = {"role": "assistant", "content": "Fine.", "reasoning_content": "Hm."}
WRITERS = {name: FAMILIES[name].write for name in ("qwen3", "qwen3.5", "glm-4.7")} | {
    "deepseek": write_deepseek_v32,
    "smollm3": write_smollm3_chat,
    "harmony": lambda base, folder: write_harmony(folder),
}


@pytest.fixture(scope="module")
def encoders(tiny, agent_kimi, tmp_path_factory):
    found = {"kimi": PromptEncoder(agent_kimi)}
    for name, write in WRITERS.items():
        shutil.copy(f"{tiny.folder}/config.json", folder := tmp_path_factory.mktemp("next"))
        found[name] = PromptEncoder(write(tiny, folder))
    return found


every_family = pytest.mark.parametrize("name", ["kimi", *WRITERS])


def tool_round(number, *, reasons=True, content="ok"):
    ids = [f"functions.read:{2 * number + index}" for index in range(2)]
    calls = [past_call(each, "read", '{"path": "a.py"}') for each in ids]
    reply = {"role": "assistant", "content": "Reading.", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": each, "content": "ok"} for each in ids]
    results[0]["content"] = content
    return [reply | ({"reasoning_content": "Hm."} if reasons else {}), *results]


def reply_of(message):
    reply, calls = Reply(), message.get("tool_calls", ())
    reply.add(Delta(0, message["content"], reasoning=message.get("reasoning_content", "")))
    for index, call in enumerate(calls):
        name, arguments = call["function"].values()
        reply.add(Delta(0, calls=[Call(index, arguments[:3], call["id"], name)]))
        reply.add(Delta(0, calls=[Call(index, arguments[3:])]))
    reply.add(Delta(0, finish="tool_calls" if calls else "stop"))
    return reply


def encoded(encoder, messages, **fields):
    return encoder.encode(Chat(messages, **{"tools": TOOLS, "thinking": True} | fields), "")


def predicted(encoder, history, message, **fields):
    prompt = encoded(encoder, history, **fields)
    return NextTurnEncoder(encoder).encode(prompt, reply_of(message), "")


def check(encoder, prediction, messages, **fields):
    """The prediction begins the real prompt, and ends one token before the new message's text."""
    tokens, length = encoded(encoder, messages, **fields).tokens, len(prediction.tokens)
    assert tokens[:length] == prediction.tokens
    assert b"".join(map(encoder.tokenizer.piece, tokens[length + 1 :])).startswith(b"NEXT")


@every_family
def test_after_an_answer_it_is_the_history_without_reasoning(encoders, name):
    history = [ASK, *tool_round(0)]
    check(encoders[name], predicted(encoders[name], history, ANSWER), [*history, ANSWER, MORE])


@every_family
def test_a_call_needs_nothing_unless_the_template_drops_its_reasoning(encoders, name):
    history, following = [ASK, *tool_round(0)], tool_round(1, content="NEXT")
    prediction = predicted(encoders[name], history, following[0])
    if name == "smollm3":
        check(encoders[name], prediction, history + following)
    else:
        assert prediction is None


@every_family
def test_a_client_that_has_stripped_reasoning_is_expected_to_again(encoders, name):
    history = [ASK, *tool_round(0, reasons=False)]
    prediction = predicted(encoders[name], history, tool_round(1)[0])
    check(encoders[name], prediction, history + tool_round(1, reasons=False, content="NEXT"))


@every_family
def test_reasoning_that_is_kept_needs_nothing_unless_the_client_strips_it(encoders, name):
    encoder, bare = encoders[name], {"role": "assistant", "content": "Fine."}
    assert predicted(encoder, [ASK, ANSWER, ASK], ANSWER, keeps_reasoning=True) is None
    prediction = predicted(encoder, [ASK, bare, ASK], ANSWER, keeps_reasoning=True)
    check(encoder, prediction, [ASK, bare, ASK, bare, MORE], keeps_reasoning=True)


def test_with_thinking_off_only_a_template_that_drops_its_empty_block_needs_one(encoders):
    bare = {"role": "assistant", "content": "Fine."}
    assert predicted(encoders["kimi"], [ASK], bare, thinking=False) is None
    prediction = predicted(encoders["qwen3"], [ASK], bare, thinking=False)
    check(encoders["qwen3"], prediction, [ASK, bare, MORE], thinking=False)


def test_a_custom_tools_text_comes_back_as_its_argument(encoders):
    reply, tools = Reply(), [custom_tool("shell", "")]
    call = Call(0, 'ls "é"', "functions.shell:2", "shell", is_custom=True)
    reply.add(Delta(0, reasoning="Hm.", calls=[call], finish="tool_calls"))
    history, encoder = [ASK, *tool_round(0, reasons=False)], encoders["kimi"]
    prediction = NextTurnEncoder(encoder).encode(encoded(encoder, history, tools=tools), reply, "")
    calls = [past_call(call.id, "shell", '{"input": "ls \\"é\\""}')]
    history += [{"role": "assistant", "content": "", "tool_calls": calls}]
    history += [{"role": "tool", "tool_call_id": call.id, "content": "NEXT"}]
    check(encoder, prediction, history, tools=tools)


def test_a_chat_that_has_filled_the_context_needs_nothing(encoders):
    assert predicted(encoders["kimi"], [ASK], ANSWER | {"content": "x " * 9000}) is None
