"""Converts Anthropic's turns to the messages of a `Chat`."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TypeAlias

from router.api.anthropic.blocks import Block, Part, ToolChange, Turn
from router.api.anthropic.content import Parts, block_parts, content_parts
from router.api.anthropic.formatting import restore_formatting
from router.api.anthropic.ids import unwrap_id
from router.api.anthropic.tools import MessagesToolset
from router.api.http.types import Json
from router.api.responses.reasoning import unpack_reasoning
from router.errors import invalid
from router.images.attachments import EARLIER_PARTS
from router.limits import MAX_MESSAGES, check_nesting
from router.request import past_call
from router.thread_pool import checked

# Claude Code starts its system prompt with this block, which can differ in every request.
_BILLING = "x-anthropic-billing-header:"
# Only Anthropic's servers can read these. `_since_compaction` has already used any summary.
_SKIPPED = ("redacted_thinking", "fallback", "mcp_tool_listing", "compaction")
_TOOL_CHANGES = ("tool_addition", "tool_removal")

_Blocks: TypeAlias = list[tuple[str, Block]]  # blocks, each with its path in the request
_Turn: TypeAlias = tuple[str, _Blocks]  # a role and its blocks


class Conversation:
    def __init__(
        self, system: str | list[Part] | None, turns: list[Turn], tools: MessagesToolset
    ) -> None:
        self._tools = tools
        self.messages = _system(content_parts(system, "system"))
        for role, run in groupby(
            self._since_compaction(_active_turns(turns)), lambda turn: turn[0]
        ):
            # Consecutive turns of one role are merged.
            merged = [[pair for pair in own if pair[1].type not in _SKIPPED] for _, own in run]
            blocks = [pair for own in merged for pair in own]
            if role == "user":
                self._add_user(blocks, newest=merged[-1])
            elif role == "system":
                self._add_system(blocks)
            else:
                self._add_assistant(blocks)
        if self.messages[-1:] == [{"role": "assistant", "content": ""}]:
            self.messages.pop()  # there is nothing to continue
        if not 0 < len(self.messages) <= MAX_MESSAGES:
            raise invalid("messages", f"it needs 1 to {MAX_MESSAGES} turns and tool results")

    def load(self, names: Iterable[str | None]) -> None:
        """Declares deferred tools after the last message that is not the assistant's."""
        if loaded := self._tools.load(names):
            last = next((m for m in reversed(self.messages) if m["role"] != "assistant"), None)
            (last.setdefault("tools", []) if last else self._tools.initial).extend(loaded)

    def keep_thinking(self, turns: int) -> None:
        """Drops the reasoning of all but the last `turns`. A whole tool loop is one turn."""
        seen = 0
        for message in reversed(self.messages):
            if message["role"] == "assistant":
                seen += "tool_calls" not in message or not seen
                if seen > turns:
                    message.pop("reasoning_content", None)

    def _since_compaction(self, turns: list[_Turn]) -> list[_Turn]:
        """The last compaction block's summary takes the place of everything before it."""
        for index, (role, blocks) in reversed(list(enumerate(turns))):
            for at, (field, block) in reversed(list(enumerate(blocks))):
                if block.type == "compaction" and block.content:
                    summary = content_parts(block.content, f"{field}.content")
                    self.messages.append({"role": "user", "content": summary})
                    changes = enumerate(block.tool_changes or ())
                    self._change_tools((f"{field}.tool_changes[{i}]", c) for i, c in changes)
                    rest = blocks[at + 1 :]
                    return [(role, rest)] * bool(rest) + turns[index + 1 :]
        return turns

    def _add_system(self, blocks: _Blocks) -> None:
        self.messages += _system(block_parts(p for p in blocks if p[1].type not in _TOOL_CHANGES))
        self._change_tools(pair for pair in blocks if pair[1].type in _TOOL_CHANGES)

    def _change_tools(self, changes: Iterable[tuple[str, Block | ToolChange]]) -> None:
        lines, added = [], []
        for field, change in checked(changes):
            tool, is_removed = change.tool, change.type == "tool_removal"
            if tool and tool.type == "tool_reference" and tool.name:
                name = tool.name
            elif tool and tool.definition and not is_removed:
                name = self._tools.define(tool.definition, f"{field}.tool.definition")
            else:
                raise invalid(f"{field}.tool", "it should name or define a tool, not an MCP server")
            self._tools.set_removed(name, is_removed)
            lines.append(f"The tool {name} is {'no longer' if is_removed else 'now'} available.")
            added += [] if is_removed else [name]
        self.messages += _system(["\n".join(lines)])
        self.load(added)

    def _add_user(self, blocks: _Blocks, newest: _Blocks) -> None:
        """Tool results go first, because chat templates expect them right after their calls."""
        rest = [(field, block) for field, block in blocks if block.type != "tool_result"]
        for field, block in checked(blocks):
            if block.type == "tool_result":
                self.messages.append(_result(block, field))
                if isinstance(block.content, list):
                    self.load(part.tool_name for part in block.content)
        if len(rest) < len(blocks) and not rest:
            return
        # An unreadable attachment is an error only if the user just sent it. Agents put the files
        # that a tool has read beside its result, so those count as earlier parts.
        is_from_user = all(block.type != "tool_result" for _, block in newest)
        new_fields = {field for field, _ in newest} if is_from_user else set()
        earlier = block_parts(pair for pair in rest if pair[0] not in new_fields)
        new = block_parts(pair for pair in rest if pair[0] in new_fields)
        message = {"role": "user", "content": earlier + new or ""}
        self.messages.append(message | {EARLIER_PARTS: len(earlier)} if earlier else message)
        self.load(block.tool_name for _, block in rest)

    def _add_assistant(self, blocks: _Blocks) -> None:
        # A tool that was called stays callable, even if its reference has been compacted away.
        self.load(name for _, block in blocks for name in _tools_used(block))
        said = (pair for pair in blocks if pair[1].type not in ("thinking", "tool_use"))
        message: Json = {"role": "assistant", "content": block_parts(said) or ""}
        thoughts = (block for _, block in blocks if block.type == "thinking")
        if reasoning := "".join(b.thinking or unpack_reasoning(b.signature) for b in thoughts):
            message["reasoning_content"] = reasoning
        if uses := [(field, block) for field, block in blocks if block.type == "tool_use"]:
            message["tool_calls"] = [self._call(block, field) for field, block in uses]
            message["content"] = message["content"] or unwrap_id(uses[0][1].id or "").gap
        self.messages.append(message)

    def _call(self, block: Block, field: str) -> Json:
        if not block.name:
            raise invalid(f"{field}.name", "it is required")
        check_nesting(block.input, f"{field}.input")
        call_id, formatting, _ = unwrap_id(block.id or block.name)
        arguments = restore_formatting(
            block.input or {}, formatting, self._tools.schema(block.name)
        )
        return past_call(call_id, block.name, arguments)


def _active_turns(turns: list[Turn]) -> list[_Turn]:
    """Drops the text of system turns that applied only to an earlier user turn."""
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    shown: list[_Turn] = []
    for index, turn in enumerate(turns):
        blocks = list(_blocks(index, turn))
        if turn.role == "system" and turn.clear_at == "next_user_message" and index < last_user:
            blocks = [pair for pair in blocks if pair[1].type in _TOOL_CHANGES]
        shown.append((turn.role, blocks))
    return shown


def _blocks(index: int, turn: Turn) -> Iterator[tuple[str, Block]]:
    field = f"messages[{index}].content"
    if not isinstance(turn.content, str):
        yield from ((f"{field}[{i}]", block) for i, block in enumerate(checked(turn.content)))
    elif turn.content:
        yield field, Block(type="text", text=turn.content)


def _system(parts: Parts) -> list[Json]:
    texts = []
    for part in checked(parts):
        if not isinstance(part, str):
            raise invalid(part.field, "a system prompt takes only text")
        texts.append(part.partition("\n")[2] if part.startswith(_BILLING) else part)
    text = "\n\n".join(filter(None, texts))
    return [{"role": "system", "content": text}] if text else []


def _tools_used(block: Block) -> list[str | None]:
    """Returns the tool that the block calls, or those that Anthropic's tool search found."""
    match block:
        case Block(type="tool_use"):
            return [block.name]
        case Block(type="tool_search_tool_result", content={"tool_references": list(found)}):
            return [str(each.get("tool_name")) for each in found if isinstance(each, dict)]
    return []


def _result(block: Block, field: str) -> Json:
    if block.tool_use_id is None:
        raise invalid(f"{field}.tool_use_id", "it is required")
    parts = content_parts(block.content, f"{field}.content")
    # No chat template has a field for a result's status, so it goes in the text.
    if block.is_error or block.status == "failed":
        parts.insert(0, "Error: ")
    elif block.status == "running":
        parts.insert(0, "Still running: ")
    return {"role": "tool", "content": parts or "", "tool_call_id": unwrap_id(block.tool_use_id).id}
