"""Kimi's tool-call ids, such as `functions.read:0`, which contain the tool's name."""

import re
from collections.abc import Callable
from itertools import count
from typing import Any

_ID = re.compile(r"(?:functions\.)?(.*?)(?::\d*)?", re.DOTALL)


def tool_name_of(call_id: str) -> str:
    found = _ID.fullmatch(call_id)
    assert found
    return found[1]


def with_kimi_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rewrites past calls' ids in Kimi's form, since the model imitates the ids that it sees."""
    used: set[str] = set()
    renamed: dict[str, list[str]] = {}  # some clients give every call the same id
    result = []
    for message in messages:
        if calls := message.get("tool_calls"):
            own = [c | {"id": _unique(c["id"], c["function"]["name"], used)} for c in calls]
            renamed |= {call["id"]: [] for call in calls}
            for old, new in zip(calls, own, strict=True):
                renamed[old["id"]].append(new["id"])
            message = message | {"tool_calls": own}
        elif ids := renamed.get(message.get("tool_call_id", "")):
            message = message | {"tool_call_id": ids.pop(0) if len(ids) > 1 else ids[0]}
        result.append(message)
    return result


def call_id_factory(messages: list[dict[str, Any]]) -> Callable[[str, str], str]:
    """Returns a function from a generated call's id and name to an id that is not yet in use."""
    used = {c["id"] for message in with_kimi_ids(messages) for c in message.get("tool_calls", ())}
    return lambda given, name: _unique(given, name, used)


def _unique(given: str, name: str, used: set[str]) -> str:
    """Returns `given` if it is unused and in Kimi's form, or else the next free id of that form."""
    stem, _, number = given.rpartition(":")
    if stem != f"functions.{name}" or not number.isdecimal() or given in used:
        given = next(n for i in count(len(used)) if (n := f"functions.{name}:{i}") not in used)
    used.add(given)
    return given
