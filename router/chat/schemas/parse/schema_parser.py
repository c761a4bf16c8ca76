"""Parses a JSON Schema of any draft into `Schema`s, noting malformed and unknown keywords."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from router.chat.schemas.json_values import ALL_KINDS, NUMBERS, Values, as_decimal, value_key
from router.chat.schemas.parse.references import RefResolver
from router.chat.schemas.parse.repairs import MAX_REF_DEPTH, cut_ref_loops, drop_dependents
from router.chat.schemas.schema import ANYTHING, NOTHING, REFERENCES, Schema
from router.chat.schemas.terminals.patterns import Pattern, read_format, read_pattern

MAX_PARTS = 10_000

_ANNOTATIONS = re.compile(
    r"x-.*|\$.*|title|description|default|examples?|deprecated|readOnly|writeOnly|definitions|id"
    r"|content(Encoding|MediaType|Schema)|nullable|discriminator|externalDocs|xml|strict|name"
    r"|propertyOrder(ing)?|markdown\w+|enum(Names|Descriptions)|errorMessage|deprecationMessage"
    r"|encrypted",
    re.DOTALL,
)
_OLD_DRAFT = re.compile(r"draft-0([3-7])")
_TYPES = {kind: frozenset({kind}) for kind in ALL_KINDS - {"fraction"}} | {"number": NUMBERS}


class TooLarge(Exception):
    pass


class SchemaParser:
    """`root` omits the keywords whose paths are in `ignored` or `malformed` (path to reason)."""

    def __init__(self, given: Any, path: str) -> None:
        dialect = given.get("$schema") if isinstance(given, dict) else None
        old = _OLD_DRAFT.search(dialect) if isinstance(dialect, str) else None
        self._ignores_siblings = bool(old)
        self._references = RefResolver(given, path, int(old[1]) if old else None)
        self.parts = self._references.parts
        if self.parts > MAX_PARTS:
            raise TooLarge(f"it has over {MAX_PARTS:,} parts")
        self.malformed: dict[str, str] = {}
        self.ignored: list[str] = []
        self._damaged: set[tuple[str, str]] = set()
        self._nullable: list[Schema] = []
        self._patterns: dict[str, Pattern] = {}
        self._schemas: dict[int, Schema] = {}
        self._unread: list[tuple[dict[str, Any], Schema]] = []
        if not isinstance(given, dict | bool):
            self.malformed[path], given = "it must be an object", True
        self.root = self._schema(given)
        for raw, schema in self._unread:  # the list grows during the loop
            self._read(raw, schema)
        schemas = [schema for _, schema in self._unread] + self._nullable
        for schema, keyword in cut_ref_loops(schemas):
            self._reject(schema, keyword, f"loops, or leads through over {MAX_REF_DEPTH} others")
        self.ignored += drop_dependents(schemas, self._damaged) if self._damaged else []

    def _schema(self, raw: Any) -> Schema:
        if isinstance(raw, bool):
            return ANYTHING if raw else NOTHING
        _require(isinstance(raw, dict), "must be a schema")
        if id(raw) not in self._schemas:
            self._schemas[id(raw)] = Schema(self._references.path(raw))
            self._unread.append((raw, self._schemas[id(raw)]))
        return self._schemas[id(raw)]

    def _read(self, raw: dict[str, Any], schema: Schema) -> None:
        is_bare = self._ignores_siblings and isinstance(raw.get("$ref"), str)
        for keyword, value in ({"$ref": raw["$ref"]} if is_bare else _as_draft_2020(raw)).items():
            # Some serializers write null for what is not set, and [] for an empty object.
            if (value is None and keyword != "const") or (value == [] and keyword == "properties"):
                continue
            try:
                if keyword in REFERENCES:
                    is_fixed = keyword == "$ref" or not self._references.is_ambiguous(_text(value))
                    _require(is_fixed, "has several anchors to choose from, which is not supported")
                    schema.keywords[keyword] = self._referred(raw, value)
                elif keyword in _READERS:
                    if (read := _READERS[keyword](self, value)) is not None:
                        schema.keywords[keyword] = read
                elif not _ANNOTATIONS.fullmatch(keyword):
                    self.ignored.append(schema.path_of(keyword[:100]))
            except ValueError as error:
                self._reject(schema, keyword, str(error))
        if raw.get("nullable") is True and schema.keywords:
            null = Schema(schema.path, {"type": _TYPES["null"]})
            self._nullable.append(Schema(schema.path, schema.keywords))
            schema.keywords = {"anyOf": [self._nullable[-1], null]}

    def _reject(self, schema: Schema, keyword: str, problem: str) -> None:
        self.malformed[schema.path_of(keyword)] = f"`{keyword}` at `{schema.path}` {problem}"
        self._damaged.add((schema.path, keyword))

    def _referred(self, holder: dict[str, Any], reference: Any) -> Schema:
        try:
            return self._schema(self._references.resolve(holder, _text(reference)))
        except ValueError as error:
            raise ValueError(f"names {reference!r:.100}, which is not in this schema") from error

    def _list(self, value: Any) -> list[Schema]:
        _require(isinstance(value, list), "must be a list of schemas")
        return list(map(self._schema, value))

    def _choices(self, value: Any) -> list[Schema]:
        _require(value != [], "must not be empty")
        return self._list(value)

    def _properties(self, value: Any) -> dict[str, Schema]:
        _require(isinstance(value, dict), "must be an object")
        return {key: self._property(key, item, value) for key, item in value.items()}

    def _property(self, key: str, item: Any, holder: dict[str, Any]) -> Schema:
        if isinstance(item, dict | bool):
            return self._schema(item)
        path = self._references.path(holder)
        self._reject(Schema(path), key[:100], "must be a schema")
        self._damaged.add((path.rpartition(".")[0], ""))
        return ANYTHING

    def _pattern_properties(self, value: Any) -> dict[Pattern, Schema]:
        return {self._pattern(key): schema for key, schema in self._properties(value).items()}

    def _dependencies(self, value: Any) -> dict[str, Schema]:
        _require(isinstance(value, dict), "must be an object")
        path = self._references.path(value)
        return {
            key: Schema(path, {"required": _names(item)}, is_derived=True)
            if isinstance(item, list)
            else self._schema(item)
            for key, item in value.items()
        }

    def _pattern(self, value: Any) -> Pattern:
        if _text(value) not in self._patterns:
            try:
                self._patterns[value] = read_pattern(value)
            except ValueError as error:
                raise ValueError(
                    "has a regular expression that is malformed or too large"
                ) from error
        return self._patterns[value]


def _as_draft_2020(raw: dict[str, Any]) -> dict[str, Any]:
    result = dict(raw)
    if isinstance(raw.get("items"), list):
        items = result.pop("items")
        result |= {"prefixItems": items, "items": raw.get("additionalItems")}
    result.pop("additionalItems", None)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(raw.get(exclusive), bool):
            result[exclusive] = result.pop(bound, None) if raw[exclusive] else None
    return result


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _text(value: Any) -> str:
    _require(isinstance(value, str), "must be a string")
    return value


def _flag(value: Any) -> bool | None:
    _require(isinstance(value, bool), "must be true or false")
    return value or None


def _number(value: Any) -> Decimal:
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    _require(is_number, "must be a number")
    return as_decimal(value)


def _divisor(value: Any) -> Decimal:
    _require(_number(value) > 0, "must be above 0")
    return as_decimal(value)


def _count(value: Any) -> int:
    _require(_number(value) >= 0 and value == int(value), "must be a whole number")
    return int(value)


def _names(value: Any) -> list[str]:
    is_list = isinstance(value, list) and all(isinstance(name, str) for name in value)
    _require(is_list, "must be a list of strings")
    return value


def _kinds(value: Any) -> frozenset[str]:
    names = [str(name).lower() for name in (value if isinstance(value, list) else [value])]
    _require(bool(names) and set(names) <= _TYPES.keys(), f"must be {', '.join(sorted(_TYPES))}")
    return frozenset().union(*(_TYPES[name] for name in names))


def _values(value: Any) -> Values:
    _require(isinstance(value, list), "must be a list")
    return {value_key(item): item for item in value}


def _plain(read: Callable[[Any], Any]) -> Callable[[SchemaParser, Any], Any]:
    return lambda _, value: read(value)


_READERS: dict[str, Callable[[SchemaParser, Any], Any]] = {
    keyword: reader
    for keywords, reader in {
        "type": _plain(_kinds),
        "enum": _plain(_values),
        "const": _plain(lambda value: _values([value])),
        "minimum maximum exclusiveMinimum exclusiveMaximum": _plain(_number),
        "multipleOf": _plain(_divisor),
        "minLength maxLength minItems maxItems minContains maxContains": _plain(_count),
        "minProperties maxProperties": _plain(_count),
        "pattern": SchemaParser._pattern,
        "format": _plain(lambda value: read_format(_text(value))),
        "uniqueItems": _plain(_flag),
        "required": _plain(_names),
        "properties": SchemaParser._properties,
        "patternProperties": SchemaParser._pattern_properties,
        "dependencies dependentRequired dependentSchemas": SchemaParser._dependencies,
        "items contains unevaluatedItems not if then else": SchemaParser._schema,
        "additionalProperties propertyNames unevaluatedProperties": SchemaParser._schema,
        "allOf prefixItems": SchemaParser._list,
        "anyOf oneOf": SchemaParser._choices,
    }.items()
    for keyword in keywords.split()
}
