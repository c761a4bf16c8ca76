"""Compiles one JSON Schema to Lark rules, enforcing as much as the size limit allows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from router.chat.schemas.budget import CHECK_STEPS, Budget, TooCostly
from router.chat.schemas.emit.json_rules import JsonRules
from router.chat.schemas.emit.tagged_rules import TaggedArguments, TaggedRules
from router.chat.schemas.json_values import OBJECT, read_json
from router.chat.schemas.lark import Definitions
from router.chat.schemas.parse.schema_parser import SchemaParser, TooLarge
from router.chat.schemas.schema import ANYTHING, Schema
from router.chat.schemas.simplify.shape_builder import ShapeBuilder
from router.chat.schemas.tagged_values import TaggedValueParser
from router.chat.schemas.validation import Validator
from router.errors import invalid

# In `ShapeBuilder.size` units. llguidance has 16-bit symbol ids, and compares all lexeme pairs.
MAX_SIZE = 16_000

_STEPS_PER_PART = 60


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are one JSON object."""


# None stands for an output format, whose keys keep their declared order.
Style = JsonArguments | TaggedArguments | None


def unchecked(text: str, budget: Budget | None = None) -> None:
    return None


@dataclass(frozen=True)
class Constraint:
    """`rule` is a Lark expression, which refers to the lines in `definitions`.

    Defined names begin with `s_` or `S_`, and a name has the same definition in every constraint.
    `unenforced` has the path of each keyword that the grammar does not enforce.
    """

    rule: str
    definitions: str = ""
    unenforced: tuple[str, ...] = ()
    size: float = 0  # its share of `MAX_SIZE`
    # Returns why a finished text, or a call's arguments as JSON, is invalid. None means valid.
    # It takes the text, and a `Budget` if it is to share one.
    check: Callable[..., str | None] = unchecked
    value_parser: TaggedValueParser | None = None  # for tagged arguments only


class SchemaCompiler:
    """Runs the pipeline on one schema. A malformed one is a 400 if strict, or else relaxed."""

    def __init__(
        self, given: Any, field: str, path: str, style: Style, is_strict: bool, steps: int
    ) -> None:
        self.field, self._path, self._style = field, path, style
        self.is_strict, self._steps = is_strict, steps
        self._kind = Schema(path, {"type": OBJECT}) if style else ANYTHING
        try:
            parsed = SchemaParser(given, path)
        except TooLarge as error:
            self._give_up(str(error))
            return
        if is_strict and parsed.malformed:
            raise invalid(field, next(iter(parsed.malformed.values())))
        self._schemas = (self._kind, parsed.root)
        self._dropped = (*parsed.malformed, *parsed.ignored)
        self._steps += _STEPS_PER_PART * parsed.parts

    def compile(self, max_size: float) -> Constraint:
        shapes = ShapeBuilder(self._schemas, max_size, self._steps)
        if not shapes.root.is_possible:
            self._give_up(f"no {'object' if self._style else 'value'} is valid by it")
            return self.compile(max_size)
        unenforced, definitions = dict.fromkeys([*self._dropped, *shapes.unenforced]), Definitions()

        def relax(*paths: str) -> None:
            unenforced.update(dict.fromkeys(paths))

        parser = None
        if isinstance(self._style, TaggedArguments):
            parser = TaggedValueParser(shapes.root, self._style.python_literals)
            rule = TaggedRules(definitions, relax, self._style).arguments(shapes.root)
        else:
            rules = JsonRules(definitions, relax, is_ordered=self._style is None)
            rule = rules.value(shapes.root)
            rules.finish()
        if definitions.is_too_deep(rule):
            return self.compile(min(max_size, shapes.size) / 2)
        check = partial(_check_json, self._schemas, is_enforced=not unenforced)
        return Constraint(*definitions.finish(rule), tuple(unenforced), shapes.size, check, parser)

    def _give_up(self, reason: str) -> None:
        if self.is_strict:
            raise invalid(self.field, f"the schema cannot be enforced: {reason}")
        self._schemas, self._dropped = (self._kind, ANYTHING), (self._path,)


def _check_json(
    schemas: tuple[Schema, ...], text: str, budget: Budget | None = None, *, is_enforced: bool
) -> str | None:
    try:
        value = read_json(text)
    except ValueError as error:
        return f"it is not JSON: {error}"
    validator = Validator(budget or Budget(CHECK_STEPS))
    try:
        violations = (validator.violation(schema, value) for schema in schemas)
        return next(map(str, filter(None, violations)), None)
    except TooCostly:
        # If the grammar enforced every keyword, complete JSON is valid without a check.
        return None if is_enforced else "it is too costly to check against the schema"
