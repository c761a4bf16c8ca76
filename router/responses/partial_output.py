"""Rebuilds the output of a background response that was stopped, with no help from its router."""

from collections.abc import Iterable
from typing import Any

import msgspec


class Change(msgspec.Struct, omit_defaults=True):
    """What one event adds to the output. Steps keep these, as their frames can be far larger."""

    output_index: int
    item: Any = None  # as it begins, and again when it is done
    part: Any = None  # of the open item, as it begins
    delta: str = ""


def assemble(steps: Iterable[bytes]) -> bytes:
    """Takes each step's changes. Returns the items, of which the last may be `incomplete`."""
    items: dict[int, dict[str, Any]] = {}
    part, pieces = None, list[str]()
    for step in filter(None, steps):
        for change in msgspec.json.decode(step, type=list[Change]):
            if change.item:
                items[change.output_index], part, pieces = change.item, None, []
            part = change.part or part
            pieces.append(change.delta)
    output = list(items.values())
    if output and (last := output[-1])["status"] == "in_progress":
        last["status"], text = "incomplete", "".join(pieces)
        if part:
            last["summary" if part["type"] == "summary_text" else "content"] = [part]
            part["text"] = text
        else:
            last["arguments"] = text
    return msgspec.json.encode(output)
