"""How each family of models writes tool calls: its markers, its grammar, and its history."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import count, groupby
from typing import Any

from llguidance import regex_to_lark

from router.chat.declarations import in_declared_order
from router.chat.replies.calls import JsonCalls, KimiCalls
from router.chat.replies.events import CallBegins, CallParser, Marker
from router.chat.template import RawJson

Json = dict[str, Any]

_TAG, _END_TAG = "<tool_call>", "</tool_call>"
_SPACING = re.compile(r'("(?:[^"\\]++|\\.)*+")|([,:])|\s+')
_GENERIC_INSTRUCTION = (
    "You can call these functions, each given with a JSON Schema of its arguments:\n{tools}\n\n"
    'To call one, write:\n<tool_call>\n{{"name": "its name", "arguments": {{...}}}}\n</tool_call>\n'
    "Its result will come back inside <tool_response> tags."
)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


class Dialect(ABC):
    """In a grammar, calls are an opener and then `rest`, which is made of the rule `call`."""

    names: dict[str, Marker] = {}
    text_opener: str | None = None
    trims = False
    calls_end_reasoning = False
    # Many clients parse arguments and write them out again. With one spacing in both the grammar
    # and the history, that of the templates, a call still renders as it was generated.
    fixes_spacing = True

    def __init__(self, ids: dict[str, int]) -> None:
        self._ids = ids
        names = {"<think>": Marker.THINK, "</think>": Marker.THINK_END} | self.names
        self.markers = {ids[name]: marker for name, marker in names.items() if name in ids}

    def token(self, marker: Marker) -> int | None:
        return next((token for token, own in self.markers.items() if own is marker), None)

    @abstractmethod
    def rest(self, parallel: bool) -> str: ...

    def call(self, name: str, arguments: str) -> str:
        return f'{literal(_json_head(name))} {arguments} "}}"'

    def parser(self) -> CallParser:
        return JsonCalls()

    def schemas(self, tools: list[Json]) -> list[Any]:
        """Each tool's parameters, with properties in the order that the prompt shows."""
        return [tool["function"].get("parameters") for tool in tools]

    def call_namer(self, messages: list[Json]) -> Callable[[CallBegins], str]:
        return lambda call: f"call_{secrets.token_hex(12)}"

    def history(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The messages and tools as the template takes them. Text in them is already masked."""
        return [_with_parsed_arguments(message) for message in messages], tools

    def _lark(self, name: str) -> str:
        return f"<[{self._ids[name]}]>" if name in self._ids else literal(name)


class Kimi(Dialect):
    names = {
        "<|tool_calls_section_begin|>": Marker.CALLS,
        "<|tool_call_begin|>": Marker.CALL,
        "<|tool_call_argument_begin|>": Marker.ARGUMENTS,
        "<|tool_call_end|>": Marker.CALL_END,
        "<|tool_calls_section_end|>": Marker.OTHER,
    }
    calls_end_reasoning = True
    fixes_spacing = False  # its template passes arguments through untouched

    def rest(self, parallel: bool) -> str:
        _, begin, _, end, last = map(self._lark, self.names)
        return f"({begin} call {end}){'+' * parallel} {last}"

    def call(self, name: str, arguments: str) -> str:
        # The model numbers its calls, so that one grammar serves every turn.
        header = regex_to_lark(f"functions\\.{_escape(name)}:[0-9]{{1,6}}")
        return f"/{header}/ {self._lark('<|tool_call_argument_begin|>')} {arguments}"

    def parser(self) -> CallParser:
        return KimiCalls()

    def schemas(self, tools: list[Json]) -> list[Any]:
        return in_declared_order(tools)

    def call_namer(self, messages: list[Json]) -> Callable[[CallBegins], str]:
        shown, _ = self.history(messages, [])
        used = {call["id"] for message in shown for call in message.get("tool_calls", ())}
        return lambda call: _kimi_id(call.id or "", call.name, used)

    def history(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The id is the only place for a tool's name, and the model copies the ids that it sees."""
        used: set[str] = set()
        renamed: dict[str, list[str]] = {}  # some clients give every call the same id
        result = []
        for message in messages:
            if calls := message.get("tool_calls"):
                own = [c | {"id": _kimi_id(c["id"], c["function"]["name"], used)} for c in calls]
                renamed |= {call["id"]: [] for call in calls}
                for old, new in zip(calls, own, strict=True):
                    renamed[old["id"]].append(new["id"])
                message = message | {"tool_calls": own}
            elif ids := renamed.get(message.get("tool_call_id", "")):
                message = message | {"tool_call_id": ids.pop(0) if len(ids) > 1 else ids[0]}
            result.append(message)
        return result, tools


class Hermes(Dialect):
    """Each call is a JSON object between tags, which may be tokens or text."""

    names = {_TAG: Marker.CALLS, _END_TAG: Marker.OTHER}
    trims = True

    def __init__(self, ids: dict[str, int]) -> None:
        super().__init__(ids)
        self.text_opener = None if _TAG in ids else _TAG

    def rest(self, parallel: bool) -> str:
        if self.text_opener:  # a lexer takes the longest text, so these may not share a start
            one, again = f'"\\n" call {literal(chr(10) + _END_TAG)}', literal(f"\n{_TAG}")
        else:
            one, again = f'"\\n" call "\\n" {self._lark(_END_TAG)}', f'"\\n" {self._lark(_TAG)}'
        return f"{one} ({again} {one})*" if parallel else one


class Generic(Hermes):
    """For a template that knows nothing of tools: all of it becomes ordinary messages."""

    def history(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        result = list(_plain_messages(messages))
        if tools:
            lines = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            instruction = _GENERIC_INSTRUCTION.format(tools=lines)
            if result[0]["role"] == "system":
                result[0] = _extended(result[0], f"\n\n{instruction}")
            else:
                result.insert(0, {"role": "system", "content": instruction})
        return result, []


class Granite(Dialect):
    """One JSON list of calls. The template asks for a token before it; Granite 3.1 writes text."""

    names = {"<|tool_call|>": Marker.CALLS}
    text_opener = _TAG

    def rest(self, parallel: bool) -> str:
        return '"[" call (", " call)* "]"' if parallel else '"[" call "]"'

    def history(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The template declares tools, but leaves calls out."""

        def spelled(message: Json) -> Json:
            calls = ", ".join(map(_json_call, message.get("tool_calls", ())))
            return _extended(message, f"{_TAG}[{calls}]") if calls else message

        return list(map(spelled, messages)), tools


def find_dialect(ids: dict[str, int], template: str) -> Dialect:
    if Kimi.names.keys() <= ids.keys():
        return Kimi(ids)
    if "<|tool_call|>" in ids and "<|tool_call|>" in template:
        return Granite(ids)
    # Qwen's coder models put XML between the same tags.
    is_hermes = _TAG in template and "tool_calls" in template and "<function=" not in template
    return Hermes(ids) if is_hermes else Generic(ids)


def _kimi_id(given: str, name: str, used: set[str]) -> str:
    """`given` if it has Kimi's form and is new; otherwise numbered as Kimi would have."""
    stem, _, number = given.rpartition(":")
    if stem != f"functions.{name}" or not number.isdecimal() or given in used:
        given = next(n for i in count(len(used)) if (n := f"functions.{name}:{i}") not in used)
    used.add(given)
    return given


def _escape(text: str) -> str:
    return re.sub(r"[^\w]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)


def _json_head(name: str) -> str:
    return f'{{"name": {literal(name)}, "arguments": '


def _json_call(call: Json) -> str:
    return f"{_json_head(call['function']['name'])}{_respaced(call['function']['arguments'])}}}"


def _respaced(arguments: str) -> str:
    """Changes only the spacing, where writing it anew would change numbers and escapes too."""
    if not isinstance(RawJson.of(arguments), RawJson):
        return arguments
    return _SPACING.sub(lambda found: found[1] or (found[2] and f"{found[2]} ") or "", arguments)


def _with_parsed_arguments(message: Json) -> Json:
    def parsed(call: Json) -> Json:
        function = call["function"]
        return call | {
            "function": function | {"arguments": RawJson.of(_respaced(function["arguments"]))}
        }

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(parsed, calls))} if calls else message


def _plain_messages(messages: list[Json]) -> Iterator[Json]:
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            yield _results(list(run))
            continue
        for message in run:
            calls = [f"{_TAG}\n{_json_call(c)}\n{_END_TAG}" for c in message.get("tool_calls", ())]
            gap = "\n" if calls and message["content"] else ""
            yield _extended(message, gap + "\n".join(calls)) if calls else message


def _results(messages: list[Json]) -> Json:
    parts: list[Any] = []
    for index, message in enumerate(messages):
        parts += ["\n" * bool(index) + "<tool_response>\n", *_parts(message), "\n</tool_response>"]
    return {"role": "user", "content": _fused(parts)}


def _extended(message: Json, text: str) -> Json:
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _fused([*_parts(message), text])}


def _parts(message: Json) -> list[Any]:
    return message["content"] if isinstance(message["content"], list) else [message["content"]]


def _fused(parts: list[Any]) -> list[Any]:
    """Joins neighbouring texts, between which a chat format might put a separator."""
    runs = groupby(parts, lambda part: isinstance(part, str))
    return [part for is_text, run in runs for part in (["".join(run)] if is_text else run)]
