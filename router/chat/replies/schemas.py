"""Makes JSON schemas, regular expressions and choices into checked rules of a grammar."""

import json
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from baton.grammar import LIMITS, complaint
from router.chat.replies.dialects import literal
from router.chat.replies.survey import MAX_PARTS, Survey, survey
from router.errors import invalid
from router.limits import MAX_SCHEMA_BYTES, check_nesting
from router.request import OutputFormat

# Without \u, which would let an extra key respell a declared one and so replace its value.
_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
# One space, or a line break and its indentation: enough for any style, and it cannot run on.
_FREE_SPACING = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# How llguidance begins the errors that do not name their keyword.
_UNNAMED_KEYWORDS = {
    "pattern": ("regex parse",),
    "$ref": ("Resource", "Pointer", "Anchor", "Failed to resolve", "Invalid URI"),
}
_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_MAX_PARTS_TOGETHER = 2 * MAX_PARTS  # more would never fit in one grammar


@dataclass
class Arguments:
    """One tool's. `rule` is None once they may be any JSON object."""

    function: dict[str, Any]
    field: str
    found: Survey
    rule: str | None

    def give_up(self, reason: str) -> None:
        if self.function.get("strict"):
            problem = f"the tool is `strict`, and its schema cannot be enforced: {reason}"
            raise invalid(self.field, problem)
        self.rule = None


class Rules:
    """Checks each rule by compiling it, so that a refusal comes before a reply has begun."""

    def __init__(self, fixes_spacing: bool) -> None:
        self._spacing = _FIXED_SPACING if fixes_spacing else _FREE_SPACING
        self._bytes = LLTokenizer("byte")
        self.any_object = _json_rule(_ANY_OBJECT, self._spacing)

    def of_format(self, wanted: OutputFormat) -> str:
        check_nesting(wanted.value, wanted.field)
        _check_size(wanted.value, wanted.field)
        reason = ""
        if wanted.kind == "json":
            found = survey(_ANY_OBJECT if wanted.value is None else wanted.value)
            rule, reason = _json_rule(found.schema, _FREE_SPACING), found.objection
        elif wanted.kind == "regex":
            rule = f"/{regex_to_lark(wanted.value, 'dw')}/" if wanted.value else '""'
        else:
            rule = " | ".join(map(literal, wanted.value))
        if reason := reason or self._objection(rule):
            raise invalid(wanted.field, f"it cannot be enforced: {reason}")
        return rule

    def of_tools(
        self, tools: list[tuple[dict[str, Any], Any, str]], beside: str | None
    ) -> list[Arguments]:
        """Takes each function with its schema and field. All must fit beside a format's rule."""
        everyone = [self._arguments(*tool) for tool in tools]
        # If they are too much together, the largest that are not strict go first.
        held = sorted(
            (each for each in everyone if each.rule),
            key=lambda each: (not each.function.get("strict"), each.found.parts),
        )
        crowded = "with the other tools it is too much for one grammar"
        while sum(each.found.parts for each in held) > _MAX_PARTS_TOGETHER:
            held.pop().give_up(crowded)
        if not self._fit(everyone, beside):
            for each in held:
                if reason := self._objection(each.rule or ""):
                    each.give_up(reason)
            while (held := [each for each in held if each.rule]) and not self._fit(
                everyone, beside
            ):
                for each in held[-1 - len(held) // 8 :][::-1]:
                    if each is held[-1] or not each.function.get("strict"):
                        each.give_up(crowded)
        return everyone

    def _arguments(self, function: dict[str, Any], schema: Any, field: str) -> Arguments:
        _check_size(schema, field)
        found = survey(_NO_ARGUMENTS if schema is None else schema)
        rule = _json_rule(found.schema | _ANY_OBJECT, self._spacing)
        arguments, kinds = (
            Arguments(function, field, found, rule),
            found.schema.get("type", "object"),
        )
        if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
            arguments.give_up("its `type` is not object")
        elif found.objection:
            arguments.give_up(found.objection)
        return arguments

    def _fit(self, everyone: list[Arguments], beside: str | None) -> bool:
        # The texts stand for what a dialect puts around arguments, with some to spare.
        calls = [f'"{i}a" "{i}b" {each.rule or self.any_object}' for i, each in enumerate(everyone)]
        spare = " ".join(f'"{index}c"' for index in range(100))
        return not self._objection("\n | ".join([spare, *calls, *filter(None, [beside])]))

    def _objection(self, rule: str) -> str:
        """llguidance has no way to fetch, so a `$ref` to elsewhere is an error here."""
        error = LLMatcher(self._bytes, f"start: {rule}", log_level=0, limits=LIMITS).get_error()
        reason = complaint(error) if error else ""
        for keyword, hints in _UNNAMED_KEYWORDS.items():
            if reason.startswith(hints) and rule.startswith("%json"):
                return f"`{keyword}`: {reason}"
        if reason.startswith("panic"):
            return "it is too much for one grammar"
        return reason.partition(". Enable ")[0]  # an option that clients do not have


def _json_rule(schema: Any, spacing: Any) -> str:
    # The options replace any in the schema, which could ask for keywords to be ignored.
    schema = {} if schema is True else schema
    schema = schema | {"x-guidance": spacing | _ESCAPES} if isinstance(schema, dict) else schema
    return f"%json {json.dumps(schema)}"


def _check_size(value: Any, field: str) -> None:
    if len(msgspec.json.encode(value)) > MAX_SCHEMA_BYTES:
        raise invalid(field, f"it is over the limit of {MAX_SCHEMA_BYTES >> 20} MiB")
