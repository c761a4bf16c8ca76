"""Declares tools as Kimi was trained to read them: in TypeScript, with JSON as the fallback.

The text must match the training data, so oddities such as `interface Name string` are deliberate.
"""

import json
from typing import Any, TypeVar

from router.thread_pool.checkpoints import checkpoint

_Kind = TypeVar("_Kind")
_Schema = dict[str, Any]

_INDENT = "  "
# Only indentation can make the declarations much longer than the request, so it is capped.
_MAX_INDENTATION = 8 << 20

_LISTED_TYPES = {name: name for name in ("string", "number", "boolean", "null")} | {
    "integer": "number",
    "object": "{}",
    "array": "Array<any>",
}
_CONSTRAINTS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_ENUM_VALUES: dict[str, type | tuple[type, ...]] = {
    "string": str,
    "number": (int, float),
    "integer": int,
    "boolean": bool,
}


class _UnwritableError(Exception):
    """The tools have no TypeScript form."""


def declare_tools(tools: list[dict[str, Any]]) -> str:
    compact = (",", ":")
    return typescript(tools) or json.dumps(sort_keys(tools), ensure_ascii=False, separators=compact)


def typescript(tools: list[dict[str, Any]]) -> str:
    """Returns "" if there are no functions, or if any of them has no TypeScript form."""
    writer = _TypeScriptWriter()
    functions = [tool.get("function") for tool in tools if tool.get("type") == "function"]
    try:
        body = "\n".join(writer.function(sort_keys(f)) for f in functions if f)
    except _UnwritableError:
        return ""
    return body and f"# Tools\n\n## functions\nnamespace functions {{\n{body}\n}}\n"


def sort_keys(value: Any) -> Any:
    checkpoint()
    if isinstance(value, dict):
        return {key: sort_keys(value[key]) for key in sorted(value)}
    return [sort_keys(item) for item in value] if isinstance(value, list) else value


class _TypeScriptWriter:
    """A reference is written as a name and never followed, so each schema is visited once."""

    def __init__(self) -> None:
        self._indentation = 0
        self._definitions: dict[str, Any] = {}
        self._refers_to_root = False

    def function(self, function: Any) -> str:
        self._definitions, self._refers_to_root = {}, False
        root = _expect(_expect(function, dict).get("parameters") or {}, dict)
        fields, rest = self._members(root, "")
        if self._refers_to_root:
            argument = "parameters"
            pieces = [f"interface parameters {_braces(list(fields.values()), '')}\n"]
        else:
            argument, pieces = _braces(_required_first(fields, root) + rest, ""), []
        for name, schema in list(self._definitions.items()):
            pieces.append(self._comment(_expect(schema, dict).get("description"), ""))
            pieces.append(f"interface {name} {self._type(schema, '')}\n")
        pieces.append(self._comment(function.get("description"), ""))
        pieces.append(f"type {function.get('name', 'function')} = (_: {argument}) => any;")
        return "".join(pieces)

    def _type(self, schema: Any, indent: str) -> str:
        checkpoint()
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in _expect(schema, dict):
            return self._reference(_expect(schema["$ref"], str))
        if "anyOf" in schema:
            return " | ".join(self._type(item, indent) for item in _expect(schema["anyOf"], list))
        if "enum" in schema:
            return _enum(schema)
        kind = schema.get("type")
        if isinstance(kind, list):
            return " | ".join(_expect(_LISTED_TYPES.get(_expect(name, str)), str) for name in kind)
        if kind == "object":
            fields, rest = self._members(schema, indent)
            return _braces(_required_first(fields, schema) + rest, indent)
        if kind == "array":
            return self._array(schema.get("items") or {}, indent)
        return "number" if kind == "integer" else _expect(kind, str)

    def _reference(self, target: str) -> str:
        if target == "#":
            self._refers_to_root = True
            return "parameters"
        name = target.rpartition("/")[2]
        if not target.startswith("#/$defs/") or name not in self._definitions:
            raise _UnwritableError
        return name

    def _members(self, schema: _Schema, indent: str) -> tuple[dict[str, str], list[str]]:
        """Returns an object's fields by name, and its `additionalProperties` entry if any."""
        self._definitions |= _expect(schema.get("$defs") or {}, dict)
        inner, rest = indent + _INDENT, []
        if (others := schema.get("additionalProperties")) is not None:
            kind = "never" if others is False else self._type(others, inner)
            rest.append(f"{inner}[k: string]: {kind}")
        required = _required(schema)
        fields = {
            name: self._field(name if name in required else f"{name}?", member, inner)
            for name, member in _expect(schema.get("properties", {}), dict).items()
        }
        return fields, rest

    def _field(self, label: str, schema: Any, indent: str) -> str:
        kind, notes = self._type(schema, indent), self._notes(schema, indent)
        default = schema.get("default") if isinstance(schema, dict) else None
        if default is not None:
            shown = (
                default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
            )
            notes += f"{indent}// Default: {shown}\n"
        self._count_indentation(1, indent)
        return f"{notes}{indent}{label}: {kind}"

    def _array(self, item: Any, indent: str) -> str:
        inner = indent + _INDENT
        if notes := self._notes(item, inner):
            return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"

    def _notes(self, schema: Any, indent: str) -> str:
        if not isinstance(schema, dict):
            return ""
        notes, kind = self._comment(schema.get("description"), indent), schema.get("type")
        if isinstance(kind, str) and not any(key in schema for key in ("$ref", "anyOf", "enum")):
            limits = [
                f"{key}: {schema[key]}" for key in _CONSTRAINTS.get(kind, ()) if key in schema
            ]
            notes += f"{indent}// {', '.join(limits)}\n" if limits else ""
        return notes

    def _comment(self, text: Any, indent: str) -> str:
        if not text:
            return ""
        self._count_indentation(_expect(text, str).count("\n") + 1, f"{indent}// ")
        return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n"))

    def _count_indentation(self, lines: int, indent: str) -> None:
        self._indentation += lines * len(indent)
        if self._indentation > _MAX_INDENTATION:
            raise _UnwritableError


def _expect(value: Any, kind: type[_Kind]) -> _Kind:
    if not isinstance(value, kind):
        raise _UnwritableError
    return value


def _required(schema: _Schema) -> set[str]:
    names = _expect(schema.get("required", []), list) if "properties" in schema else []
    return {name for name in names if isinstance(name, str)}


def _required_first(fields: dict[str, str], schema: _Schema) -> list[str]:
    required = _required(schema)
    return [fields[name] for name in sorted(fields, key=lambda name: name not in required)]


def _braces(entries: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(entries) + f"\n{indent}}}" if entries else "{}"


def _enum(schema: _Schema) -> str:
    values, declared = _expect(schema["enum"], list), schema.get("type")
    listed = declared if isinstance(declared, list) else [declared]
    kinds = [kind for kind in listed if kind != "null"]
    allowed = _ENUM_VALUES.get(str(kinds[0]), object) if kinds else object
    if len(kinds) > 1 or not all(value is None or isinstance(value, allowed) for value in values):
        raise _UnwritableError
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
