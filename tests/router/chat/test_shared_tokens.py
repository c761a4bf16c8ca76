"""Where the prompts of sessions with one system prompt fork, for models that have a state."""

import pytest
from msgspec.structs import replace

from baton.models.architecture import WindowConfig
from router.preprocessor import Preprocessor
from router.request import Chat, Request, ToolChoice
from tests.support.chats import ASK, assistant
from tests.support.families import FAMILIES, TOOLS

SYSTEM = {"role": "system", "content": "Be brief. " * 20}
OTHER = {"role": "user", "content": "Why?"}


@pytest.fixture
def spec(tiny, tmp_path):
    base = FAMILIES["qwen3.5"].write(tiny, tmp_path)
    window = WindowConfig(tokens=8, layers=(0,))
    return replace(base, architecture=replace(base.architecture, window=window))


def submit(preprocessor, prompt):
    request = Request(prompt=prompt, prompt_field="messages")
    return preprocessor.make_submit("a", request, preprocessor._run(request, {b""}, 4096))


def test_they_end_just_before_the_first_user_message_on_every_turn(spec):
    preprocessor = Preprocessor(spec, None)
    required = ToolChoice("required")
    for system, tools in [([SYSTEM], TOOLS), ([SYSTEM], []), ([], TOOLS), ([SYSTEM] * 2, [])]:
        turns = [ASK], [ASK, assistant("Yo"), ASK], [OTHER]
        choice = required if tools else ToolChoice()
        chats = [Chat([*system, *each], tools=tools, tool_choice=choice) for each in turns]
        submits = [submit(preprocessor, chat) for chat in chats]
        columns = zip(*(each.tokens for each in submits), strict=False)
        common = next(at for at, tokens in enumerate(columns) if len(set(tokens)) > 1)
        assert common > 200
        assert [each.shared_tokens for each in submits] == [common - 1] * 3


def test_a_later_turn_renders_only_itself(spec, monkeypatch):
    preprocessor, rendered = Preprocessor(spec, None), []
    encode = preprocessor.encoder.encode
    monkeypatch.setattr(
        preprocessor.encoder, "encode", lambda *a, **k: rendered.append(a) or encode(*a, **k)
    )
    for turns in ([ASK], [ASK, assistant("Yo"), ASK], [OTHER]):
        submit(preprocessor, Chat([SYSTEM, *turns], tools=TOOLS))
    assert len(rendered) == 3 + 1


def test_there_are_none_without_a_state_or_a_chat(spec):
    stateless = replace(spec, architecture=replace(spec.architecture, window=None))
    assert submit(Preprocessor(stateless, None), Chat([SYSTEM, ASK])).shared_tokens == 0
    assert submit(Preprocessor(spec, None), "Once upon a time").shared_tokens == 0
