"""Converts the input items of the Responses API to the messages of a `Chat`."""

from dataclasses import dataclass

from router.api.http.types import Json
from router.api.responses.arguments import format_arguments
from router.api.responses.builtin import BUILT_INS
from router.api.responses.hosted import FROM_CLIENT, FROM_SERVER, hosted_parts
from router.api.responses.items import Item, TextConfig
from router.api.responses.parts import ItemPart, Part, normalize_parts
from router.api.responses.reasoning import unpack_reasoning
from router.api.responses.tools import DeclaredTool, ResponsesTool, full_name
from router.api.responses.toolset import ResponsesToolset, ToolUpdate
from router.errors import invalid
from router.images.attachments import EARLIER_PARTS
from router.limits import check_nesting
from router.request import CUSTOM_INPUT, OutputFormat, past_call

_CALLS = {"function_call", "custom_tool_call", *(f"{name}_call" for name in BUILT_INS)}
_RESULTS = {f"{call}_output" for call in _CALLS}
NO_STATE = "stored responses are not available here; send the items themselves"
_NO_COMPACTION = "this server does not compact; have the model write a summary, and send that"
_REFUSED = {"item_reference": NO_STATE} | dict.fromkeys(
    ("compaction", "compaction_summary", "context_compaction", "compaction_trigger"), _NO_COMPACTION
)


@dataclass
class _Turn:
    """One assistant message, reassembled from the items that a reply was split into."""

    reasoning: list[str]
    content: list[Part]
    calls: list[Json]
    is_answered: bool = False  # it has a message that was finished
    is_cut: bool = False  # its last item is text or reasoning that was not finished
    is_resumed: bool = False  # a later item continued an unfinished one

    def normalized(self) -> Json:
        content = self.content
        if self.is_resumed and all(isinstance(part, str) for part in content):
            content = ["".join(map(str, content))]  # a template may put newlines between parts
        given = {"reasoning_content": "".join(self.reasoning), "tool_calls": self.calls}
        message = {"role": "assistant", "content": content if any(content) else ""}
        return message | {key: value for key, value in given.items() if value}


class History:
    """The messages, and the settings that are in force after the last of them."""

    def __init__(
        self, tools: ResponsesToolset, effort: str | None, wanted: OutputFormat | None
    ) -> None:
        self.tools, self.effort, self.format = tools, effort, wanted
        self._messages: list[Json | _Turn] = []
        self._shown: dict[str, DeclaredTool] = {}

    def messages(self) -> list[Json]:
        return [each.normalized() if isinstance(each, _Turn) else each for each in self._messages]

    @property
    def is_unfinished(self) -> bool:
        last = self._messages[-1] if self._messages else None
        return isinstance(last, _Turn) and last.is_cut and not last.calls

    def add(self, item: Item, field: str) -> None:
        kind = "item_reference" if item.is_reference else item.type or "message"
        if kind in _REFUSED:
            raise invalid(field, f"it is of the type {kind!r}, and {_REFUSED[kind]}")
        if kind not in _READERS:
            raise invalid(f"{field}.type", f"{kind[:50]!r} items are not supported")
        _READERS[kind](self, item, field)

    def _turn(self, *, is_call: bool = False) -> _Turn:
        """Returns the open turn. Text ends a turn, unless that would part calls from results."""
        last = self._messages[-1] if self._messages else None
        if not isinstance(last, _Turn) or (last.is_answered and not last.calls and not is_call):
            self._messages.append(last := _Turn([], [], []))
        return last

    def _add_message(self, item: Item, field: str) -> None:
        parts = normalize_parts(item.content, f"{field}.content")
        if item.role == "assistant":
            turn = self._turn()
            turn.content += parts
            turn.is_resumed |= turn.is_cut
            turn.is_cut = item.is_unfinished
            turn.is_answered = bool(turn.content) and not turn.is_cut
        elif item.role is None or item.content is None:
            raise invalid(field, "a message needs `role` and `content`")
        else:
            role = "system" if item.role == "developer" else item.role
            self._messages.append({"role": role, "content": parts or ""})

    def _add_agent_message(self, item: Item, field: str) -> None:
        """Chat templates have no role for another agent, so its message becomes a user's."""
        if item.content is None:
            raise invalid(f"{field}.content", "it is required")
        sender = f"the agent {item.author}" if item.author else "another agent"
        heading = f"Message from {sender}{f' to {item.recipient}' if item.recipient else ''}:\n"
        parts = normalize_parts(item.content, f"{field}.content")
        self._messages.append({"role": "user", "content": [heading, *parts]})

    def _add_reasoning(self, item: Item, field: str) -> None:
        if text := _reasoning(item):
            turn = self._turn()
            turn.reasoning.append(text)
            turn.is_cut = item.is_unfinished

    def _add_call(self, item: Item, field: str) -> None:
        self._turn(is_call=True).calls.append(_call(item, field))

    def _add_result(self, item: Item, field: str) -> None:
        self._messages.append(_result(item, field))

    def _add_tools(self, item: Item, field: str) -> None:
        if self._messages:
            self._announce(self.tools.load(_tools(item, field), f"{field}.tools"), [])
        else:
            self.tools.load_initial(_tools(item, field), f"{field}.tools")

    def _add_found(self, item: Item, field: str) -> None:
        found = self.tools.load(_tools(item, field), f"{field}.tools")
        names = ", ".join(each.name for each in found)
        text = f"These tools can now be called: {names}" if found else "No tools were found."
        result = {"role": "tool", "content": text, "tool_call_id": item.call_id or "tool_search"}
        self._messages.append(result | self._declarations(found))

    def _announce(self, added: list[DeclaredTool], removed: list[str]) -> None:
        text = f"These tools can no longer be called: {', '.join(removed)}" if removed else ""
        if (declarations := self._declarations(added)) or removed:
            self._messages.append({"role": "system", "content": text} | declarations)

    def _declarations(self, tools: list[DeclaredTool]) -> Json:
        """Declares each tool once, so that many short references cannot inflate the prompt."""
        new = {each.name: each for each in tools if self._shown.get(each.name) is not each}
        self._shown |= new
        return {"tools": [each.normalized() for each in new.values()]} if new else {}

    def _configure(self, item: Item, field: str) -> None:
        if item.reasoning:
            self.effort = item.reasoning.checked_effort(f"{field}.reasoning") or self.effort
        if isinstance(item.text, TextConfig) and item.text.format:
            self.format = item.text.format.normalized(f"{field}.text.format")
        if isinstance(item.tools, ToolUpdate):
            self._announce(*self.tools.update(item.tools, f"{field}.tools"))
        elif item.tools:
            raise invalid(f"{field}.tools", "it should have `add`, `remove` or `replace`")

    def _add_hosted(self, item: Item, field: str) -> None:
        parts = hosted_parts(item, field)
        if parts and item.type in FROM_SERVER:
            turn = self._turn()
            turn.content += parts
            turn.is_cut = False
        elif parts:  # This is a tool's result, so an unreadable part becomes a note, not an error.
            self._messages.append({"role": "user", "content": parts, EARLIER_PARTS: len(parts)})


_READERS = {
    "message": History._add_message,
    "agent_message": History._add_agent_message,
    "reasoning": History._add_reasoning,
    **dict.fromkeys(_CALLS, History._add_call),
    **dict.fromkeys(_RESULTS, History._add_result),
    "tool_search_output": History._add_found,
    "additional_tools": History._add_tools,
    "configuration_update": History._configure,
    **dict.fromkeys(FROM_SERVER | FROM_CLIENT, History._add_hosted),
}


def _reasoning(item: Item) -> str:
    def text(parts: str | list[ItemPart] | None) -> str:
        return parts if isinstance(parts, str) else "\n\n".join(p.text or "" for p in parts or ())

    return text(item.content) or unpack_reasoning(item.encrypted_content) or text(item.summary)


def _call(item: Item, field: str) -> Json:
    key, name = "arguments", str(item.type).removesuffix("_call")
    if built_in := BUILT_INS.get(name):
        key, arguments = built_in.key, getattr(item, built_in.key) or {}
        if isinstance(arguments, dict) and name != "tool_search":
            arguments = built_in.as_written(arguments)
    elif item.name:
        is_custom, name = item.type == "custom_tool_call", full_name(item.namespace, item.name)
        arguments = {CUSTOM_INPUT: item.input or ""} if is_custom else item.arguments or {}
    else:
        raise invalid(f"{field}.name", "it is required")
    if not isinstance(arguments, str):
        check_nesting(arguments, f"{field}.{key}")
        arguments = format_arguments(arguments, item.id or "")
    return past_call(item.call_id or name, name, arguments)


def _result(item: Item, field: str) -> Json:
    # A local shell's result has the call's id in `id`. A result without a call has only a name.
    own_id = item.id if item.type == "local_shell_call_output" else None
    call_id = item.call_id or own_id or full_name(item.namespace, item.name)
    if not call_id and item.call_id is None:
        raise invalid(f"{field}.call_id", "it is required")
    if isinstance(item.output, dict):
        raise invalid(f"{field}.output", "it should be a string or a list of parts")
    content = normalize_parts(item.output, f"{field}.output")
    if item.type == "apply_patch_call_output" and item.status:  # the item may have no other output
        content.insert(0, f"Status: {item.status}\n")
    return {"role": "tool", "content": content or "", "tool_call_id": call_id}


def _tools(item: Item, field: str) -> list[ResponsesTool]:
    if isinstance(item.tools, ToolUpdate):
        raise invalid(f"{field}.tools", "it should be a list")
    return item.tools or []
