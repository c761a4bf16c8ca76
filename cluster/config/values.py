"""Checks each key and value against the sections' types. msgspec judges, and this explains."""

import re
from collections.abc import Callable, Iterable
from datetime import date
from difflib import get_close_matches
from functools import partial
from typing import Any

import msgspec
from msgspec import inspect
from msgspec.inspect import DictType, ListType, StructType, Type

from baton.about import SIZE_PATTERN
from cluster.config.errors import Mistake, Place
from cluster.config.kinds import choices, in_words, sections
from cluster.config.sections import Config

ANCHOR_PREFIX = "x-"  # of top-level keys that are ignored, so that they can hold anchors

_FILE = inspect.type_info(Config)
_Fits = Callable[[Any], bool]
_SECRET_SECTIONS = ("database", "webhooks")  # whose values no message repeats
_LIKENESS = 0.7  # any lower, and `gpu` is taken for `cpu`


def to_config(raw: Any) -> Config:
    if not isinstance(raw, dict):
        raise Mistake(
            (), "should be a mapping with the key `models`, as in `models: [{source: MODEL}]`."
        )
    own = {key: value for key, value in raw.items() if not str(key).startswith(ANCHOR_PREFIX)}
    return _convert(_tidy(own, _FILE, (), partial(_fits, Config)), Config)


def _convert(value: Any, annotation: Any) -> Any:
    return msgspec.convert(value, annotation, strict=False)


def _fits(annotation: Any, value: Any) -> bool:
    try:
        _convert(value, annotation)
    except msgspec.ValidationError:
        return False
    return True


def _tidy(value: Any, kind: Type, place: Place, fits: _Fits) -> Any:
    """The value without the keys that were left empty. Its parts are judged before it is."""
    for each in choices(kind):
        if isinstance(each, StructType) and isinstance(value, dict):
            return _section(value, each, place)
        if isinstance(each, DictType) and isinstance(value, dict):
            return _named(value, each, place, fits)
        if isinstance(each, ListType) and isinstance(value, list):
            value = [
                _tidy(item, each.item_type, (*place, index), lambda one: fits([one]))
                for index, item in enumerate(value)
            ]
    if not fits(value):
        raise _wrong_value(value, kind, place)
    return value


def _named(given: dict, kind: DictType, place: Place, fits: _Fits) -> dict:
    for name in given:
        if not isinstance(name, str):
            complaint = f"has a name that YAML reads as {name}. Put it in quotes."
            raise Mistake((*place, str(name)), complaint)
        if not fits({name: {}}):
            raise Mistake((*place, name), f"should have {in_words(kind.key_type)}.")
    return {
        name: _tidy(
            {} if own is None else own,
            kind.value_type,
            (*place, name),
            lambda one: fits({"a": one}),
        )
        for name, own in given.items()
    }


def _section(given: dict, kind: StructType, place: Place) -> dict:
    kinds = {field.name: field.type for field in kind.fields}
    for key in given:
        if key not in kinds:
            raise Mistake((*place, str(key)), _key_hint(str(key), kinds), lead="unknown key")
    tidy = {}
    for field in msgspec.structs.fields(kind.cls):
        name, own = field.name, (*place, field.name)
        if given.get(name) is not None:
            tidy[name] = _tidy(given[name], kinds[name], own, partial(_fits, field.type))
        elif field.required:
            raise Mistake(own, f"is missing. Give it {in_words(kinds[name])}.")
    try:
        _convert(tidy, kind.cls)
    except msgspec.ValidationError as error:  # the section's own rules, which begin with a key
        _, key, complaint = str(error).split("`", 2)
        raise Mistake((*place, key), f"{complaint.strip()}.") from None
    return tidy


def _key_hint(key: str, known: Iterable[str]) -> str:
    if re.fullmatch(r"\w+:\S+", key):
        return "Put a space after the colon."
    homes = [
        f"under `{path}`" if path else "at the top level"
        for path, section in sections(_FILE)
        if any(field.name == key for field in section.fields)
    ]
    if homes:
        return f"It belongs {' or '.join(homes)}; check its indentation."
    if close := get_close_matches(key.lower(), list(known), n=1):
        return f"Did you mean `{close[0]}`?"
    return f"Known keys: {', '.join(known)}."


def _wrong_value(value: Any, kind: Type, place: Place) -> Mistake:
    is_secret = place[0] in _SECRET_SECTIONS and "events" not in place
    found = "" if is_secret else f", not {_shown(value)}"
    is_size = any(getattr(each, "pattern", None) == SIZE_PATTERN for each in choices(kind))
    hints = (_value_hint(value, each) for each in choices(kind) if not is_size)
    hint = next(filter(None, hints), "")
    return Mistake(place, f"should be {in_words(kind)}{found}. {hint}".rstrip())


def _shown(value: Any) -> str:
    match value:
        case list():
            return f"a list of {len(value)}"
        case dict():
            return "a mapping"
        case None | "":
            return "empty"
        case bool():
            return str(value).lower()
    return repr(value[:60]) if isinstance(value, str) else str(value)[:60]


def _value_hint(value: Any, kind: Type) -> str:
    match kind, value:
        case inspect.LiteralType(), str():
            words = [str(word) for word in kind.values]
            close = get_close_matches(value.lower().strip(), words, n=1, cutoff=_LIKENESS)
            return f"Did you mean `{close[0]}`?" if close else ""
        case ListType(), _ if not isinstance(value, list):
            return "Begin each entry with `- `, or put the entries in [brackets]."
        case StructType(), _ if not isinstance(value, int | float):
            return f"Write it as `{{{kind.fields[0].name}: ...}}`, with a space after the colon."
        case inspect.IntType() | inspect.FloatType() | inspect.DecimalType(), str():
            is_dressed = re.search(r"\d", value) and re.search(r"[^\d.-]", value)
            return (
                "Write it with no unit or separator, and a point for decimals."
                if is_dressed
                else ""
            )
        case inspect.StrType(), int() | float() | date():
            return "Put it in quotes."
    return ""
