"""Compiles in a helper process, which is ended at a limit of CPU time or memory.

llguidance cannot be interrupted, and a few kilobytes of regex can cost it minutes and gigabytes.
What passes here is also all that a worker will ever be given to compile.
"""

import io
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from router.chat.account_cache import deep_size
from router.chat.schemas.compiler import Constraint, Style, unchecked
from router.chat.schemas.constraints import check_limits, compile_format, compile_tools
from router.chat.schemas.schema import Schema
from router.chat.schemas.simplify.shapes import Shape
from router.errors import invalid
from router.request import OutputFormat
from router.thread_pool.checkpoints import checkpoint
from router.thread_pool.helpers import OverLimit, call_in_helper, reserved

_Value = TypeVar("_Value")
_Tools = list[tuple[dict[str, Any], str]]

_MEMORY = (192 << 20, 640 << 20)  # the first is enough for all but the largest, and waits less
_GRAMMAR_SECONDS = 2
_SCHEMA_SECONDS, _SECONDS_PER_BYTE = 5, 5 / 2**20


class Compiled(NamedTuple, Generic[_Value]):
    value: _Value
    held_bytes: int


def format_constraint(fmt: OutputFormat) -> Compiled[Constraint]:
    check_limits(fmt.value, fmt.field)
    is_grammar = fmt.kind in ("regex", "grammar")
    seconds = _GRAMMAR_SECONDS if is_grammar else _schema_seconds(fmt.value)
    return _compile(partial(compile_format, fmt), fmt.field, seconds)


def tool_constraints(
    tools: _Tools, style: Style, answer: Constraint | None
) -> Compiled[list[Constraint]]:
    """Takes what `compile_tools` does. With no `answer`, only strict tools have a `check`."""
    job = partial(_tools, tools, style, answer and replace(answer, check=unchecked))
    return _compile(job, "tools", _schema_seconds(tools))


def _tools(tools: _Tools, style: Style, answer: Constraint | None) -> list[Constraint]:
    return [
        each if answer or function.get("strict") else replace(each, check=unchecked)
        for (function, _), each in zip(tools, compile_tools(tools, style, answer), strict=True)
    ]


def _schema_seconds(value: Any) -> float:
    return _SCHEMA_SECONDS + _SECONDS_PER_BYTE * len(msgspec.json.encode(value))


def _compile(job: Callable[[], _Value], field: str, seconds: float) -> Compiled[_Value]:
    for memory in _MEMORY:
        try:
            with reserved(memory):
                data = call_in_helper(partial(_packed, job), memory, seconds)
        except OverLimit as error:
            if error.is_time:
                break
        else:
            value = _unpacked(data)
            return Compiled(value, deep_size(value))
    limits = f"{seconds:.0f} s of CPU time or {_MEMORY[-1] >> 20} MiB"
    raise invalid(field, f"it cannot be enforced: compiling it takes over {limits}")


def _packed(job: Callable[[], Any]) -> bytes:
    """Pickles schemas and shapes one by one, since a chain of them is too deep for recursion."""
    nodes: list[Schema | Shape] = []

    def empty(node: Any) -> tuple:
        nodes.append(node)
        return object.__new__, (type(node),)

    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = {Schema: empty, Shape: empty}
    pickler.dump(job())
    for node in nodes:  # the list grows during the loop
        pickler.dump((node, vars(node)))
    pickler.dump(None)
    return file.getvalue()


def _unpacked(data: bytes) -> Any:
    unpickler = pickle.Unpickler(_CheckedFile(data))
    value = unpickler.load()
    for node, fields in iter(unpickler.load, None):
        vars(node).update(fields)
    return value


class _CheckedFile(io.BytesIO):
    """Pickles are read in frames of 64 KiB, which gives a long one its checkpoints."""

    def read(self, size: int | None = -1) -> bytes:
        checkpoint()
        return super().read(size)
