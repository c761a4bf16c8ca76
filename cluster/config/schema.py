"""The cluster file's JSON Schema, for editors."""

import re
from typing import Any

import msgspec
from msgspec.inspect import Field, type_info

from cluster.config.convert import ANCHOR_PREFIX
from cluster.config.introspection import find_sections, metadata
from cluster.config.sections import Config

_LINK = re.compile(r"\[([^]]+)\]\(([^)]+)\)")


def json_schema() -> dict[str, Any]:
    _, definitions = msgspec.json.schema_components([Config])
    for section in {each.cls: each for _, each in find_sections(type_info(Config))}.values():
        definition = definitions[section.cls.__name__]
        definition.pop("description", None)  # the class's docstring, which is not for operators
        definition["additionalProperties"] = False
        definition["properties"] = {
            f.name: _key(definition["properties"][f.name], f) for f in section.fields
        }
    root = definitions.pop("Config")
    accounts = root["properties"]["accounts"]["anyOf"][0]
    accounts["additionalProperties"] = _or_empty(accounts["additionalProperties"])
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    own = {"title": "Baton cluster file", "patternProperties": {f"^{ANCHOR_PREFIX}": {}}}
    return head | root | own | {"$defs": definitions}


def _key(schema: dict[str, Any], field: Field) -> dict[str, Any]:
    words, default = f"{schema.pop('description')}.", schema.pop("default", None)
    for each in schema.get("anyOf", [schema]):
        if each.pop("format", None) == "decimal":  # msgspec describes a Decimal as a string
            each["type"] = "number"
    if documented := metadata(field.type, "default"):
        words += f" Default: {documented}."
    notes: dict[str, Any] = {"description": _LINK.sub(r"\1 (docs/\2)", words)}
    if not documented and isinstance(default, str | int | float):
        notes["default"] = default
    return notes | (schema if field.required else _or_empty(schema))


def _or_empty(schema: dict[str, Any]) -> dict[str, Any]:
    """Also allows null, because an empty key takes its default."""
    empty = {"type": "null"}
    return {"anyOf": [*(each for each in schema.get("anyOf", [schema]) if each != empty), empty]}
