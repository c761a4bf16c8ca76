"""Makes JSON schemas, regular expressions and choices into checked rules of a grammar."""

import json
import logging
from typing import Any

import msgspec
from llguidance import LLMatcher, regex_to_lark

from baton.grammar import LIMITS, complaint
from router.chat.replies.dialects import literal
from router.errors import invalid
from router.limits import MAX_SCHEMA_BYTES, check_nesting
from router.request import OutputFormat

logger = logging.getLogger(__name__)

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


def format_rule(wanted: OutputFormat) -> str:
    check_nesting(wanted.value, wanted.field)
    _check_size(wanted.value, wanted.field)
    if wanted.kind == "json":
        rule = _json_rule(_ANY_OBJECT if wanted.value is None else wanted.value, _FREE_SPACING)
    elif wanted.kind == "regex":
        rule = f"/{regex_to_lark(wanted.value, 'dw')}/" if wanted.value else '""'
    else:
        rule = " | ".join(map(literal, wanted.value))
    if reason := _objection(rule):
        raise invalid(wanted.field, f"it cannot be enforced: {reason}")
    return rule


def arguments_rule(
    function: dict[str, Any], schema: Any, field: str, fixes_spacing: bool
) -> tuple[str, bool]:
    """The rule, and whether it is only any JSON object because `schema` cannot be enforced."""
    _check_size(schema, field)
    spacing = _FIXED_SPACING if fixes_spacing else _FREE_SPACING
    if isinstance(schema, dict) and schema:
        kinds = schema.get("type", "object")
        is_object = "object" in (kinds if isinstance(kinds, list) else [kinds])
        rule = _json_rule(schema | _ANY_OBJECT, spacing)
        reason = _objection(rule) if is_object else "its `type` is not object"
    else:
        rule, reason = _json_rule(_NO_ARGUMENTS if schema is None else _ANY_OBJECT, spacing), ""
    if not reason:
        return rule, False
    if function.get("strict"):
        raise invalid(field, f"the tool is `strict`, and its schema cannot be enforced: {reason}")
    logger.warning("Any JSON object may be passed to the tool %r: %r", function["name"], reason)
    return _json_rule(_ANY_OBJECT, spacing), True


def _json_rule(schema: Any, options: object) -> str:
    # The options replace any in the schema, which could ask for keywords to be ignored.
    schema = {} if schema is True else schema
    schema = schema | {"x-guidance": options} if isinstance(schema, dict) else schema
    return f"%json {json.dumps(schema)}"


def _objection(rule: str) -> str:
    """llguidance has no way to fetch, so a `$ref` to elsewhere is an error here."""
    error = LLMatcher.validate_grammar(f"start: {rule}", limits=LIMITS)
    reason = complaint(error) if error else ""
    for keyword, hints in _UNNAMED_KEYWORDS.items():
        if reason.startswith(hints) and rule.startswith("%json"):
            return f"`{keyword}`: {reason}"
    return reason.partition(". Enable ")[0]  # an option that clients do not have


def _check_size(value: Any, field: str) -> None:
    if len(msgspec.json.encode(value)) > MAX_SCHEMA_BYTES:
        raise invalid(field, f"it is over the limit of {MAX_SCHEMA_BYTES >> 20} MiB")
