"""Encodes a chat in Harmony, gpt-oss's format, where a turn is a series of messages on channels.

The model's template writes the system and developer messages, which hold the date, the effort and
the tools. The turns are written here, because the template renders a call unlike the model does,
which would end the cached prefix, and refuses or drops text, further calls and system messages.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from baton.errors import SetupError
from baton.specs import ModelSpec
from baton.vocabulary.base import Vocabulary
from router.chat.harmony_markers import (
    ANALYSIS,
    ASSISTANT,
    COMMENTARY,
    END,
    FINAL,
    MARKERS,
    MESSAGE,
    START,
    STOPS,
)
from router.chat.prompts.chat_template import ChatTemplate
from router.chat.prompts.jinja_format import JinjaFormat
from router.chat.prompts.normalize import first_with_reasoning
from router.chat.prompts.template_probe import Json, TemplateFeatures
from router.chat.prompts.template_workarounds import parts_of, whole_tool
from router.chat.token_counter import TokenCounter
from router.chat.tool_formats import HARMONY
from router.errors import RequestError, invalid
from router.request import Chat
from router.thread_pool.checkpoints import checked

_USER, _DEVELOPER = f"{START}user{MESSAGE}", f"{START}developer{MESSAGE}"
_EMPTY_TURN = {"role": "user", "content": ""}


def is_harmony(tokenizer: Vocabulary, template: ChatTemplate) -> bool:
    if all(name in tokenizer.control_tokens for name in MARKERS):
        with suppress(RequestError):
            return template.render({"messages": [_EMPTY_TURN]}).endswith(_USER + END + ASSISTANT)
    return False


class HarmonyFormat(JinjaFormat):
    def _detect_features(self, spec: ModelSpec) -> TemplateFeatures:
        ids = self._tokenizer.control_tokens
        if ids[END] in spec.stop_tokens or any(ids[n] not in spec.stop_tokens for n in STOPS):
            raise SetupError(
                f"{spec.name} has the Harmony format, so `eos_token_id` in its "
                f"generation_config.json must list {ids[STOPS[0]]} and {ids[STOPS[1]]} "
                f"({' and '.join(STOPS)}), and not {ids[END]} ({END})."
            )
        efforts = "low", "medium", "high"
        return TemplateFeatures(tool_format=HARMONY, prints_parallel_calls=False, efforts=efforts)

    def _text(self, chat: Chat, counter: TokenCounter) -> str:
        if chat.variables.get("builtin_tools"):
            complaint = "Baton runs no `builtin_tools`; declare them as functions in `tools`"
            raise invalid("chat_template_kwargs", complaint)
        messages = [
            self._masked(m | {"content": self._joined(m["content"])}, counter)
            for m in chat.messages
        ]
        last = messages.pop() if chat.continues else {}
        variables = {"reasoning_effort": "low"} if chat.is_instant else {}
        variables |= self._variables(chat, counter)
        system = messages[0]["role"] == "system"
        texts = [self._head(messages[:system], self._masked(chat.tools, counter), variables)]
        if system:  # the head has its content, but not the tools that it loads
            messages[0] |= {"content": ""}
        texts += self._turns(chat, messages)
        if last or variables.get("add_generation_prompt", True):
            texts.append(_reply_so_far(chat, last))
        return "".join(texts)

    def _head(self, system: list[Json], tools: list[Json], variables: Json) -> str:
        """The system message, and the developer's if there are instructions or tools."""
        variables = variables | {"tools": list(map(_printable, checked(tools))) or None}
        return self._render([*system, _EMPTY_TURN], **variables).rpartition(_USER)[0]

    def _turns(self, chat: Chat, messages: list[Json]) -> Iterator[str]:
        first_kept, called = first_with_reasoning(chat, messages), None
        names: dict[str, str] = {}  # of the tools, by the ids of their calls
        for index, message in enumerate(checked(messages)):
            role, text = message["role"], "".join(parts_of(message))
            if role == "assistant":
                if index >= first_kept and (reasoning := message.get("reasoning_content")):
                    yield ASSISTANT + ANALYSIS + reasoning + END
                calls = message.get("tool_calls", ())
                if text or not calls:
                    yield ASSISTANT + (COMMENTARY if calls else FINAL) + text + END
                for call in calls:
                    function = call["function"]
                    called = names[call["id"]] = function["name"]
                    yield ASSISTANT + HARMONY.render([(called, function["arguments"] or "{}")])
            elif role == "tool":
                name = names.get(message.get("tool_call_id", ""))
                name = name or called or message.get("name") or "unknown"
                yield f"{START}functions.{name} to=assistant{COMMENTARY}{text}{END}"
            elif text or role == "user":
                yield (_USER if role == "user" else _DEVELOPER) + text + END
            if tools := message.get("tools"):
                yield "".join(self._head([], tools, {}).partition(_DEVELOPER)[1:])


def _reply_so_far(chat: Chat, message: Json) -> str:
    """The generation prompt, and the message to continue if there is one."""
    reasoning, content = message.get("reasoning_content"), "".join(message.get("content", ""))
    text = ASSISTANT + (ANALYSIS + reasoning if reasoning else "")
    # With thinking off and tools, the model still chooses a channel, and the grammar bars analysis.
    if content or (chat.is_instant and not chat.callable_tools):
        text += (END + ASSISTANT if reasoning else "") + FINAL + content
    return text


def _printable(tool: Json) -> Json:
    """The template fails on a missing description, and on an enum's default that is no string."""
    function = whole_tool(tool)["function"]
    properties = function["parameters"].get("properties")
    if isinstance(properties, dict):
        properties = {name: _with_text_default(each) for name, each in properties.items()}
        function["parameters"] = function["parameters"] | {"properties": properties}
    return tool | {"function": function | {"description": function["description"] or ""}}


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
