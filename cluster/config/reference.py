"""Generates the cluster file's reference page, docs/cluster-file.md."""

import re

from msgspec import NODEFAULT, Struct
from msgspec.inspect import Field, StructType, type_info

from cluster.config.introspection import describe_type, find_sections, metadata
from cluster.config.sections import Config

_OPENING = """\
# The cluster file's keys

`baton schema --markdown` generates this page.
[configuration.md](configuration.md#the-cluster-file) has an example and the file's syntax.
The flags are those of `baton serve`, and they override the file.
"""
_HEADER = "| Key | Flag | Takes | Default | Meaning |\n|---|---|---|---|---|"


def reference_page() -> str:
    tables = [_table(path, section) for path, section in find_sections(type_info(Config))]
    return "\n".join([_OPENING, *tables])


def _table(path: str, section: StructType) -> str:
    title = f"`{path}`" if path else "Top level"
    return "\n".join([f"## {title}\n", _HEADER, *(_row(path, key) for key in section.fields), ""])


def _row(path: str, field: Field) -> str:
    name, type_ = f"`{field.name}`", field.type
    if below := next(find_sections(type_, f"{path}.{field.name}"), None):
        name = f"[{name}](#{_anchor(below[0])})"
    flag, meaning = metadata(type_, "flag"), metadata(type_, "description")
    return f"| {name} | {flag} | {describe_type(type_)} | {_default(field)} | {meaning} |"


def _anchor(title: str) -> str:
    return re.sub(r"\W", "", title).lower()


def _default(field: Field) -> str:
    if documented := metadata(field.type, "default"):
        return documented
    if field.required:
        return "required"
    match field.default_factory() if field.default is NODEFAULT else field.default:
        case Struct():
            return ""
        case bool(value):
            return f"`{str(value).lower()}`"
        case str(value):
            return f"`{value}`"
        case int(value) | float(value):
            return str(value).removesuffix(".0")
    return "none"
