"""The cluster file's JSON Schema, for editors."""

import re
from typing import Any

import msgspec
from msgspec.inspect import Field, type_info

from cluster.config.kinds import note, sections
from cluster.config.sections import Config
from cluster.config.values import ANCHOR_PREFIX

_LINK = re.compile(r"\[([^]]+)\]\(([^)]+)\)")


def json_schema() -> dict[str, Any]:
    _, parts = msgspec.json.schema_components([Config])
    for section in {each.cls: each for _, each in sections(type_info(Config))}.values():
        part = parts[section.cls.__name__]
        part.pop("description", None)  # a docstring, for programmers
        part["additionalProperties"] = False
        part["properties"] = {f.name: _key(part["properties"][f.name], f) for f in section.fields}
    root = parts.pop("Config")
    accounts = root["properties"]["accounts"]["anyOf"][0]
    accounts["additionalProperties"] = _or_empty(accounts["additionalProperties"])
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    own = {"title": "Baton cluster file", "patternProperties": {f"^{ANCHOR_PREFIX}": {}}}
    return head | root | own | {"$defs": parts}


def _key(schema: dict[str, Any], field: Field) -> dict[str, Any]:
    words, default = f"{schema.pop('description')}.", schema.pop("default", None)
    for each in schema.get("anyOf", [schema]):
        if each.pop("format", None) == "decimal":  # msgspec would have it in quotes
            each["type"] = "number"
    if told := note(field.type, "default"):
        words += f" Default: {told}."
    notes: dict[str, Any] = {"description": _LINK.sub(r"\1 (docs/\2)", words)}
    if not told and isinstance(default, str | int | float):
        notes["default"] = default
    return notes | (schema if field.required else _or_empty(schema))


def _or_empty(schema: dict[str, Any]) -> dict[str, Any]:
    """A key that is left empty takes its default."""
    empty = {"type": "null"}
    return {"anyOf": [*(each for each in schema.get("anyOf", [schema]) if each != empty), empty]}
