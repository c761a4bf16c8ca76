"""Reduces equivalent ways of writing a chat to one, before the chat format sees it."""

from dataclasses import replace

from router.chat.prompts.template_probe import (
    THINK,
    THINK_END,
    Json,
    TemplateFeatures,
    history_switches,
)
from router.chat.prompts.template_workarounds import parts_of
from router.chat.prompts.tool_results import with_results_in_place
from router.errors import invalid
from router.request import Chat


def normalized(chat: Chat, field: str, features: TemplateFeatures) -> Chat:
    messages = _with_new_tools_only(chat)
    if chat.continues:
        last = messages[-1]
        if last["role"] != "assistant" or last.get("tool_calls") or len(messages) < 2:
            complaint = "to be continued, they must end in an assistant's reply with no tool calls"
            raise invalid(field, complaint)
        messages[-1] = _to_continue(last, may_reason=features.reasons and not chat.is_instant)
    # Results move here, before their images are collected, so that the images move with them.
    messages = with_results_in_place(messages, features)
    keeps = chat.keeps_reasoning
    if any(chat.variables.get(name) is value for name, value in history_switches(True).items()):
        keeps = True
    return replace(chat, messages=messages, keeps_reasoning=keeps)


def first_with_reasoning(chat: Chat, messages: list[Json]) -> int:
    """The index from which reasoning is kept. Reasoning up to the last final answer is dropped."""
    if chat.is_instant:
        return len(messages)
    if chat.keeps_reasoning:
        return 0
    answers = (
        index
        for index, message in enumerate(messages)
        if message["role"] == "assistant" and not message.get("tool_calls")
    )
    return max(answers, default=-1) + 1


def _with_new_tools_only(chat: Chat) -> list[Json]:
    """Drops tools that a message loads if the prompt has already declared them identically."""
    declared = {str(tool["function"].get("name")): tool for tool in chat.tools}
    messages = []
    for message in chat.messages:
        if "tools" in message:
            loaded = {str(tool["function"].get("name")): tool for tool in message["tools"]}
            new = [tool for name, tool in loaded.items() if declared.get(name) != tool]
            declared |= loaded
            message = {key: value for key, value in message.items() if key != "tools"}
            if new:
                message["tools"] = new
            elif message["role"] == "system" and not message["content"]:
                continue
        messages.append(message)
    return messages or chat.messages


def _to_continue(message: Json, *, may_reason: bool) -> Json:
    """Prepares the message to continue. An unclosed `<think>` in its content becomes reasoning."""
    parts = parts_of(message)
    if not may_reason:
        message = {key: value for key, value in message.items() if key != "reasoning_content"}
    elif len(parts) == 1 and isinstance(parts[0], str) and parts[0].startswith(THINK):
        reasoning, is_closed, _ = parts[0].removeprefix(THINK).partition(THINK_END)
        if not is_closed:
            return message | {"content": "", "reasoning_content": reasoning.lstrip("\n")}
    return message if any(parts) else message | {"content": ""}
