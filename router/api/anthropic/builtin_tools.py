"""Declarations of the built-in tools that the client runs.

A request only names such a tool, because Claude is trained on it. Other models need a description,
and a schema with the arguments that the client's code expects.
"""

import re
from typing import Any

from msgspec import Struct

from router.api.http.types import Json

_VERSIONED = re.compile(r"(bash|text_editor|memory|computer|wait)_([0-9]{8})")


class BuiltinTool(Struct, kw_only=True):
    type: str | None = None
    max_characters: int | None = None
    max_wait_seconds: int | None = None
    display_width_px: int | None = None
    display_height_px: int | None = None
    display_number: int | None = None
    enable_zoom: bool | None = None


def declare_builtin(tool: BuiltinTool) -> tuple[str, Json] | None:
    """Returns the tool's description and schema, or None if the client does not run it."""
    if not (found := _VERSIONED.fullmatch(tool.type or "")):
        return None
    match found[1]:
        case "bash":
            return _bash()
        case "text_editor":
            return _editor(int(found[2]), tool.max_characters)
        case "memory":
            return _memory()
        case "wait":
            return _wait(tool.max_wait_seconds)
    return _computer(int(found[2]), tool)


def _bash() -> tuple[str, Json]:
    description = (
        "Runs a command in a bash shell and returns its output. The shell keeps its directory and "
        "variables between calls. It has no terminal, so avoid interactive programs."
    )
    return description, _object(
        command=_of("string", "The command. Required unless `restart` is true."),
        restart=_of("boolean", "Starts a new shell instead of running a command."),
    )


def _editor(version: int, max_characters: int | None) -> tuple[str, Json]:
    commands = ["view", "create", "str_replace", "insert"]
    description = (
        "Reads and edits text files. `view` shows a file with line numbers, or lists a directory. "
        "`create` writes a whole file. `str_replace` replaces text that occurs exactly once. "
        "`insert` adds text after a line."
    )
    if version < 20250429:
        commands.append("undo_edit")
        description += " `undo_edit` reverts the last edit of a file."
    if max_characters:
        description += f" A view is cut off after {max_characters} characters."
    arguments = _file_arguments()
    if version < 20250728:
        del arguments["insert_text"]
        arguments["new_str"] = _of("string", "The new text, for `str_replace` and `insert`.")
    return description, _object("command", "path", command=_one_of(commands), **arguments)


def _memory() -> tuple[str, Json]:
    description = (
        "Keeps notes in files under /memories, which outlast this conversation. View that "
        "directory before you start a task, and record your progress there as you work. `view` "
        "shows a file or lists a directory. `create` writes a whole file. `str_replace` replaces "
        "text that occurs exactly once. `insert` adds text after a line. `delete` removes a file "
        "or directory, and `rename` moves one. Every command but `rename` needs `path`."
    )
    return description, _object(
        "command",
        command=_one_of(["view", "create", "str_replace", "insert", "delete", "rename"]),
        **_file_arguments(),
        old_path=_of("string", "For `rename`: the present path."),
        new_path=_of("string", "For `rename`: the new path."),
    )


def _file_arguments() -> Json:
    return {
        "path": _of("string", "The path of the file or directory."),
        "view_range": _integers(2, "For `view`: first and last line, from 1. -1 is the end."),
        "file_text": _of("string", "For `create`: the file's content."),
        "old_str": _of("string", "For `str_replace`: the exact text to replace."),
        "new_str": _of("string", "For `str_replace`: the text to put in its place."),
        "insert_line": _of("integer", "For `insert`: the line to insert after. 0 is the top."),
        "insert_text": _of("string", "For `insert`: the text to add."),
    }


def _wait(most: int | None) -> tuple[str, Json]:
    description = "Waits until a tool call that is still running has a result."
    if most:
        description += f" One wait lasts at most {most} seconds."
    return description, _object(timeout_seconds=_of("integer", "The longest time to wait."))


def _computer(version: int, tool: BuiltinTool) -> tuple[str, Json]:
    description = (
        "Controls a desktop with the mouse and keyboard. Take a screenshot to see it, and another "
        "to check what an action did. Positions are in pixels from the top left corner."
    )
    if tool.display_width_px and tool.display_height_px:
        description += f" The screen is {tool.display_width_px}x{tool.display_height_px} pixels."
    if tool.display_number is not None:
        description += f" It is X11 display :{tool.display_number}."
    actions = ["screenshot", "cursor_position", "mouse_move", "key", "type", "left_click"]
    actions += ["right_click", "middle_click", "double_click", "left_click_drag"]
    arguments = {
        "coordinate": _integers(2, "x and y to move or drag to. Clicks happen at the pointer."),
        "text": _of("string", "What to type, or keys by their xdotool names, such as `ctrl+s`."),
    }
    if version >= 20250124:
        actions += ["triple_click", "left_mouse_down", "left_mouse_up", "scroll", "hold_key"]
        actions += ["wait"]
        arguments |= {
            "coordinate": _integers(2, "x and y to click or scroll at, or to move or drag to."),
            "start_coordinate": _integers(2, "For `left_click_drag`: x and y to drag from."),
            "scroll_direction": _one_of(["up", "down", "left", "right"]),
            "scroll_amount": _of("integer", "For `scroll`: how many steps of the wheel."),
            "duration": _of("number", "For `hold_key` and `wait`: how many seconds."),
        }
    if tool.enable_zoom:
        actions.append("zoom")
        arguments["region"] = _integers(4, "For `zoom`: left, top, right and bottom.")
    return description, _object("action", action=_one_of(actions), **arguments)


def _object(*required: str, **properties: Any) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _of(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _one_of(words: list[str]) -> Json:
    return {"type": "string", "enum": words}


def _integers(count: int, description: str) -> Json:
    size = {"minItems": count, "maxItems": count}
    return _of("array", description) | {"items": {"type": "integer"}} | size
