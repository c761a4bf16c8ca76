"""What a tool's schema or an output format demands: a rule for the grammar, and a final check."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec
from llguidance import LLMatcher, regex_to_lark

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.client_grammars import nested
from router.chat.schemas.compiling import ROOM, Compiled, JsonArguments, Source
from router.chat.schemas.lark import compiled, either, literal, matches, objection
from router.chat.schemas.raw_values import RawValues
from router.chat.schemas.schema import Schema
from router.chat.schemas.tagged import TaggedArguments
from router.chat.schemas.validation import Validator
from router.chat.schemas.values import read_json
from router.errors import invalid
from router.limits import MAX_SCHEMA_BYTES, check_nesting
from router.request import OutputFormat

__all__ = ["Constraint", "Constraints", "JsonArguments", "TaggedArguments"]

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_CONTROL_TOKEN = re.compile(r"<\[[0-9]+\]>")
_CHECK_STEPS = 100_000  # a check holds up the event loop
_LEAST_ROOM = 8  # kept for each tool, which is enough for a few required keys
_STEPS_PER_SCHEMA = 30_000
_STEPS_PER_REQUEST = 300_000


@dataclass(frozen=True)
class Constraint:
    """`rule` is a Lark expression, which needs the lines in `definitions`.

    Their names begin with `s_` or `S_`, and equal names have equal lines in all constraints.
    `unenforced` has the place of each keyword that the grammar does not hold.
    """

    rule: str
    definitions: str = ""
    unenforced: tuple[str, ...] = ()
    size: float = 0  # of the room in a grammar
    _check: Callable[[str], str | None] = field(default=lambda text: None, repr=False)
    _raw_values: RawValues | None = field(default=None, repr=False)

    def check(self, text: str) -> str | None:
        """Why a finished text, or a call's arguments as JSON, is invalid. None if it is valid."""
        return self._check(text)

    def read_argument(self, key: str, text: str, earlier: Mapping[str, str]) -> str:
        """The JSON text of a tagged argument's raw value.

        `earlier` has the JSON texts of the call's arguments so far. They can decide the type of
        this one, where the schema is a choice between objects.
        """
        assert self._raw_values
        return self._raw_values.read(key, text, earlier)

    def is_text(self, key: str) -> bool:
        """Whether a tagged argument can only be a string."""
        assert self._raw_values
        return self._raw_values.is_text(key)


class Constraints:
    """For any thread. It compiles each rule, so that a refusal comes before a reply has begun."""

    def of_format(self, wanted: OutputFormat) -> Constraint:
        check_nesting(wanted.value, wanted.field)
        _check_size(wanted.value, wanted.field)
        if wanted.kind == "json":
            given = _ANY_OBJECT if wanted.value is None else wanted.value
            source = Source(given, wanted.field, wanted.field, None, True, _STEPS_PER_REQUEST // 3)
            return _constraint(source, _fitted([source], None, ROOM * 3 / 4)[0], None)
        try:
            rule = _text_rule(wanted)
            if reason := objection(matcher := compiled(rule)):
                raise ValueError(reason)
        except ValueError as error:
            raise invalid(wanted.field, f"it cannot be enforced: {error}") from error
        if wanted.kind == "choice":
            return Constraint(rule, _check=partial(_check_choice, frozenset(wanted.value)))
        return Constraint(rule, _check=partial(_check_match, matcher, wanted.field))

    def of_tools(
        self,
        tools: list[tuple[dict[str, Any], str]],
        style: JsonArguments | TaggedArguments,
        beside: Constraint | None,
    ) -> list[Constraint]:
        """Takes each function with its field. All of them fit in one grammar with `beside`."""
        steps = min(_STEPS_PER_SCHEMA, _STEPS_PER_REQUEST // max(len(tools), 1))
        sources = []
        for function, name in tools:
            given = _NO_ARGUMENTS if function.get("parameters") is None else function["parameters"]
            check_nesting(given, name)
            _check_size(given, name)
            is_strict = bool(function.get("strict"))
            sources.append(Source(given, name, f"{name}.parameters", style, is_strict, steps))
        results = _fitted(sources, beside, ROOM - (beside.size if beside else 0))
        return [_constraint(*pair, style) for pair in zip(sources, results, strict=True)]


def _fitted(sources: list[Source], beside: Constraint | None, room: float) -> list[Compiled]:
    """If the schemas are too much together, the largest give up their innermost values."""
    results = [source.compile(room) for source in sources]
    while True:
        for index, share in _shares(sources, results, room).items():
            if share < results[index].size:
                results[index] = sources[index].compile(share)
        if not (reason := _objection(results, beside)):
            return results
        if room < 1:
            raise invalid(sources[0].field, f"it cannot be enforced: {reason}")
        room = min(room, sum(result.size for result in results)) // 2


def _shares(sources: list[Source], results: list[Compiled], room: float) -> dict[int, float]:
    """Strict tools come first, and then the smallest, so that few tools lose anything."""
    shares = {}
    for must_hold in (True, False):
        indexes = [i for i, source in enumerate(sources) if source.must_hold == must_hold]
        for done, index in enumerate(sorted(indexes, key=lambda i: results[i].size)):
            later = len(indexes) - done - 1
            offer = max(room - later * _LEAST_ROOM, room / (later + 1))
            shares[index] = min(results[index].size, offer)
            room -= shares[index]
    return shares


def _objection(results: list[Compiled], beside: Constraint | None) -> str:
    everyone: list[Compiled | Constraint] = [*results, *filter(None, [beside])]
    # The texts stand for what a model's format puts around arguments, with some to spare.
    calls = [f'"{index}a" "{index}b" {each.rule}' for index, each in enumerate(everyone)]
    spare = " ".join(f'"{index}c"' for index in range(100))
    lines = dict.fromkeys(line for each in everyone for line in each.definitions.split("\n"))
    # The trial's vocabulary has only bytes, so one of its tokens stands for every control token.
    definitions = _CONTROL_TOKEN.sub("<[256]>", "\n".join(lines))
    return objection(compiled("\n | ".join([spare, *calls]), definitions))


def _constraint(
    source: Source, result: Compiled, style: JsonArguments | TaggedArguments | None
) -> Constraint:
    check = partial(_check_json, source.schemas, is_held=not result.unenforced)
    raw = (
        RawValues(result.root, style.python_literals)
        if isinstance(style, TaggedArguments)
        else None
    )
    return Constraint(result.rule, result.definitions, result.unenforced, result.size, check, raw)


def _text_rule(wanted: OutputFormat) -> str:
    if wanted.kind == "regex":
        return f"/{regex_to_lark(wanted.value, 'dw')}/" if wanted.value else '""'
    return nested(wanted.value) if wanted.kind == "grammar" else either(map(literal, wanted.value))


def _check_json(schemas: tuple[Schema, ...], text: str, is_held: bool) -> str | None:
    try:
        value = read_json(text)
    except ValueError as error:
        return f"it is not JSON: {error}"
    validator = Validator(Budget(_CHECK_STEPS))
    try:
        faults = (validator.fault(schema, value) for schema in schemas)
        return next(map(str, filter(None, faults)), None)
    except TooCostly:
        # Complete JSON from a grammar that holds every keyword is valid.
        return None if is_held else "it is too costly to check against the schema"


def _check_choice(choices: frozenset[str], text: str) -> str | None:
    return None if text in choices else "it is none of the choices"


def _check_match(matcher: LLMatcher, field: str, text: str) -> str | None:
    try:
        return (
            None if matches(matcher, text, Budget(_CHECK_STEPS)) else f"it does not match `{field}`"
        )
    except TooCostly:
        return None  # the worker has matched the same text to the same rule


def _check_size(value: Any, field: str) -> None:
    if len(msgspec.json.encode(value)) > MAX_SCHEMA_BYTES:
        raise invalid(field, f"it is over the limit of {MAX_SCHEMA_BYTES >> 20} MiB")
