"""Kimi's tool-call ids, such as `functions.read:0`, which contain the tool's name."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from router.thread_pool.checkpoints import checked

_ID = re.compile(r"(?:functions\.)?(.*?)(?::\d*)?", re.DOTALL)


def tool_name_of(call_id: str) -> str:
    found = _ID.fullmatch(call_id)
    assert found
    return found[1]


def with_kimi_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rewrites past calls' ids in Kimi's form, since the model imitates the ids that it sees."""
    unique = _UniqueIds(())
    renamed: dict[str, list[str]] = {}  # last first; some clients give every call the same id
    result = []
    for message in checked(messages):
        if calls := message.get("tool_calls"):
            own = [c | {"id": unique(c["id"], c["function"]["name"])} for c in checked(calls)]
            renamed |= {call["id"]: [] for call in calls}
            for old, new in zip(calls[::-1], own[::-1], strict=True):
                renamed[old["id"]].append(new["id"])
            message = message | {"tool_calls": own}
        elif ids := renamed.get(message.get("tool_call_id", "")):
            message = message | {"tool_call_id": ids.pop() if len(ids) > 1 else ids[0]}
        result.append(message)
    return result


def call_id_factory(messages: list[dict[str, Any]]) -> Callable[[], Callable[[str, str], str]]:
    """For each choice, makes a function from a generated call's id and name to an unused id."""
    past = {c["id"] for message in with_kimi_ids(messages) for c in message.get("tool_calls", ())}
    return partial(_UniqueIds, past)


class _UniqueIds:
    def __init__(self, past: Collection[str]) -> None:
        self._past = past
        self._used: set[str] = set()
        self._numbers: dict[str, int] = {}  # by name, so that no id is tried twice

    def __call__(self, given: str, name: str) -> str:
        """Returns `given` if it is unused and in Kimi's form, or else the next free such id."""
        stem, _, digits = given.rpartition(":")
        if stem != f"functions.{name}" or not digits.isdecimal() or self._is_taken(given):
            number = max(len(self._past) + len(self._used), self._numbers.get(name, 0))
            while self._is_taken(given := f"functions.{name}:{number}"):
                number += 1
            self._numbers[name] = number
        self._used.add(given)
        return given

    def _is_taken(self, call_id: str) -> bool:
        return call_id in self._used or call_id in self._past
