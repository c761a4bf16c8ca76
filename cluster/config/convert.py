"""Converts parsed YAML to a `Config` with msgspec. No error repeats a value: it may be a secret."""

import re
from difflib import get_close_matches
from typing import Annotated, Any, get_args, get_origin

import msgspec
from msgspec.inspect import LiteralType, StructType, Type, type_info

from cluster.config.errors import ConfigError, KeyPath
from cluster.config.introspection import alternatives, describe_type
from cluster.config.sections import Config

ANCHOR_PREFIX = "x-"  # top-level keys with this prefix are ignored, so they can hold anchors

_MIN_SIMILARITY = 0.7  # any lower, and `cpu` would be suggested for `gpu`


def to_config(raw: Any) -> Config:
    if not isinstance(raw, dict):
        raise ConfigError((), "should be a mapping with the key `models`.")
    own = {key: value for key, value in raw.items() if not str(key).startswith(ANCHOR_PREFIX)}
    return _convert(own, Config, ())


def _convert(value: Any, annotation: Any, key_path: KeyPath) -> Any:
    """Converts the innermost values first, so that an error has its exact key path."""
    type_ = type_info(annotation)
    bare = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    section = next((t.cls for t in alternatives(type_) if isinstance(t, StructType)), None)
    if section and isinstance(value, dict):
        return _convert_section(value, section, key_path)
    if get_origin(bare) is list and isinstance(value, list):
        value = [_convert(v, get_args(bare)[0], (*key_path, i)) for i, v in enumerate(value)]
    elif get_origin(bare) is dict and isinstance(value, dict):
        name_type, entry_type = get_args(bare)
        entries = {}
        for name, entry in value.items():
            _convert(name, name_type, at := (*key_path, str(name)))
            entries[name] = _convert({} if entry is None else entry, entry_type, at)
        return entries
    try:
        return msgspec.convert(value, annotation, strict=False)
    except msgspec.ValidationError as error:
        got = re.search(r"^Expected .*(, got `\w+`)", str(error))
        problem = f"should be {describe_type(type_)}{got[1] if got else ''}."
        raise ConfigError(key_path, problem + _suggest_value(value, type_)) from None


def _convert_section(given: dict, section: Any, key_path: KeyPath) -> Any:
    fields = {field.name: field for field in msgspec.structs.fields(section)}
    for key in given:
        if key not in fields:
            close = get_close_matches(str(key).lower(), fields, n=1)
            hint = f"Did you mean `{close[0]}`?" if close else f"Known keys: {', '.join(fields)}."
            raise ConfigError((*key_path, str(key)), hint, prefix="unknown key")
    values = {}
    for name, field in fields.items():
        if given.get(name) is not None:  # an empty key takes its default
            values[name] = _convert(given[name], field.type, (*key_path, name))
        elif field.required:
            expected = describe_type(type_info(field.type))
            raise ConfigError((*key_path, name), f"is missing. Give it {expected}.")
    try:
        return section(**values)
    except ValueError as error:  # from `__post_init__`, whose messages begin with a key
        _, key, problem = str(error).split("`", 2)
        raise ConfigError((*key_path, key), f"{problem.strip()}.") from None


def _suggest_value(value: Any, type_: Type) -> str:
    words = [str(v) for t in alternatives(type_) if isinstance(t, LiteralType) for v in t.values]
    text = value.lower().strip() if isinstance(value, str) else ""
    close = get_close_matches(text, words, n=1, cutoff=_MIN_SIMILARITY)
    return f" Did you mean `{close[0]}`?" if close else ""
