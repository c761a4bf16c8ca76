"""What a tool's schema or an output format demands: a rule for the grammar, and a final check."""

import json
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from router.request import OutputFormat

Piece = tuple[str | int, ...]

_FREE = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
_FIXED = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class JsonArguments:
    is_spaced_freely: bool


@dataclass(frozen=True)
class TaggedArguments:
    """An argument is before_key KEY (before_text raw-string | before_json JSON) after_value."""

    before_key: Piece
    before_text: Piece
    before_json: Piece
    after_value: Piece
    python_literals: bool = False


@dataclass(frozen=True)
class Constraint:
    rule: str
    definitions: str = ""
    unenforced: tuple[str, ...] = ()
    texts: frozenset[str] = frozenset()

    def check(self, text: str) -> str | None:
        return None

    def read_argument(self, key: str, text: str) -> str:
        if not self.is_text(key):
            try:
                json.loads(text)
                return text
            except ValueError:
                pass
        return json.dumps(text, ensure_ascii=False)

    def is_text(self, key: str) -> bool:
        return key in self.texts


class Constraints:
    def of_format(self, wanted: OutputFormat) -> Constraint:
        if wanted.kind == "json":
            return _json({"type": "object"} if wanted.value is None else wanted.value, _FREE)
        if wanted.kind == "regex":
            return Constraint(f"/{regex_to_lark(wanted.value, 'dw')}/" if wanted.value else '""')
        return Constraint(f"({' | '.join(_lark((text,)) for text in wanted.value)})")

    def of_tools(
        self,
        tools: list[tuple[dict[str, Any], str]],
        style: JsonArguments | TaggedArguments,
        beside: Constraint | None,
    ) -> list[Constraint]:
        none = {"additionalProperties": False}
        schemas = [(tool.get("parameters") or none) | {"type": "object"} for tool, _ in tools]
        if isinstance(style, TaggedArguments):
            return [_tagged(schema, style) for schema in schemas]
        return [_json(schema, _FREE if style.is_spaced_freely else _FIXED) for schema in schemas]


def _json(schema: Any, spacing: Any) -> Constraint:
    schema = {} if schema is True else schema
    return Constraint(f"%json {json.dumps(schema | {'x-guidance': spacing | {'lenient': True}})}")


def _tagged(schema: dict[str, Any], style: TaggedArguments) -> Constraint:
    properties = schema.get("properties", {})
    texts = frozenset(key for key, own in properties.items() if own.get("type") == "string")
    end, definitions = _lark(style.after_value), ""
    raw = f"/(?s:.*)/ {end}"
    if not any(isinstance(part, int) for part in style.after_value):
        raw = f"s_raw_{''.join(map(str, style.after_value)).encode().hex()}"
        definitions = f"{raw}[lazy]: /(?s:.*)/ {end}"
    arguments = [
        f"{_lark((*style.before_key, key, *style.before_text))} {raw}"
        if key in texts
        else f"{_lark((*style.before_key, key, *style.before_json))} "
        f"{_json(own, _FIXED).rule} {end}"
        for key, own in properties.items()
    ]
    return Constraint(f"({' | '.join(arguments)})*" if arguments else '""', definitions, (), texts)


def _lark(piece: Piece) -> str:
    return " ".join(
        f"<[{part}]>" if isinstance(part, int) else json.dumps(part, ensure_ascii=False)
        for part in piece
    )
