"""Structured output: the fields with which OpenAI, vLLM and SGLang constrain a reply."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from baton.specs import SamplingOptions
from router.api.http.misspellings import check_spelling
from router.api.http.types import Json
from router.errors import invalid
from router.request import OutputFormat

_Choices = Annotated[list[str], Meta(min_length=1)]
_WRAPPER_KEYS = {"name", "description", "strict", "schema"}
# Each of these top-level fields gives a whole format, of this kind.
_SHORTHANDS: dict[str, Any] = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
}


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "regex", "choice", "grammar"] | None = None
    json_schema: Json | None = None
    schema: Json | None = None  # SGLang and llama.cpp also accept the schema here
    strict: bool | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None

    def normalized(self) -> OutputFormat | None:
        implied = (
            kind for kind in ("json_schema", "regex", "choice", "grammar") if getattr(self, kind)
        )
        kind: Any = self.type or next(implied, "json_schema" if self.schema else "text")
        field = f"response_format.{kind}"
        if kind == "text":
            return None
        if kind in ("regex", "choice", "grammar"):
            if (value := getattr(self, kind)) is None:
                raise invalid(field, "it is required")
            return _format(kind, value, field, self.strict)
        given, strict = self.json_schema or {}, self.strict
        if "name" in given:
            check_spelling(given, ["schema"], field)
        if isinstance(given.get("schema"), dict | bool | str) or given.keys() <= _WRAPPER_KEYS:
            schema, strict = given.get("schema", self.schema), given.get("strict", strict)
        else:
            schema = given
        return _format("json", schema, field, strict)


class StructuredOutputs(Struct):
    """The form that vLLM uses."""

    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None


class FormatFields(SamplingOptions, kw_only=True):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Json | str | None = None
    regex: str | None = None
    ebnf: str | None = None

    def output_format(self) -> OutputFormat | None:
        """A request may repeat one format, or ask for any JSON and also give a schema."""
        given = sorted(self._formats(), key=lambda each: each.value is None)
        for other in given[1:]:
            if other.kind != given[0].kind or other.value not in (None, given[0].value):
                complaint = f"a reply can have only one format, and `{given[0].field}` gives one"
                raise invalid(other.field, complaint)
        return given[0] if given else None

    def _formats(self) -> Iterator[OutputFormat]:
        if self.response_format and (given := self.response_format.normalized()):
            yield given
        if outputs := self.structured_outputs:
            if outputs.json_object:
                yield _format("json", None, "structured_outputs.json_object")
            for kind in ("json", "regex", "choice", "grammar"):
                if (value := getattr(outputs, kind)) is not None:
                    yield _format(kind, value, f"structured_outputs.{kind}")
        for field, kind in _SHORTHANDS.items():
            if (value := getattr(self, field)) not in (None, "", []):
                yield _format(kind, value, field)


def _format(kind: Any, value: Any, field: str, strict: Any = None) -> OutputFormat:
    """A schema may be JSON text. A stop string may cut the output unless `strict` is true."""
    if kind == "json" and isinstance(value, str):
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError) as error:
            raise invalid(field, f"it should be a JSON schema: {error}") from None
    if kind == "json" and not isinstance(value, dict | bool | None):
        raise invalid(field, "it should be a JSON schema, which is an object")
    return OutputFormat(kind, value, field, is_strict=strict is not False, may_be_cut=not strict)
