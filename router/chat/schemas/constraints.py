"""The entry point: compiles an output format or tool schemas to grammar rules and final checks."""

import re
import time
from functools import partial
from typing import Any

import msgspec
from llguidance import regex_to_lark

from router.chat.schemas.budget import CHECK_STEPS, STEP_SECONDS, Budget, TooCostly
from router.chat.schemas.client_grammars import nested_grammar
from router.chat.schemas.compiler import MAX_SIZE, Constraint, SchemaCompiler, Style
from router.chat.schemas.lark import (
    Definitions,
    byte_matcher,
    compile_error,
    either,
    literal,
    matches,
)
from router.errors import invalid
from router.limits import MAX_SCHEMA_BYTES, check_nesting
from router.request import OutputFormat

_ANY_OBJECT = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_SPECIAL_TOKEN = re.compile(r"<\[[0-9]+\]>")
_MIN_TOOL_SIZE = 8  # reserved for each tool, and enough for a few required keys
_STEPS_PER_SCHEMA = 30_000
_STEPS_PER_REQUEST = 300_000


def compile_format(fmt: OutputFormat) -> Constraint:
    """Tries the rule in llguidance, so that a bad format is refused before the reply begins."""
    check_limits(fmt.value, fmt.field)
    if fmt.kind == "json":
        given = _ANY_OBJECT if fmt.value is None else fmt.value
        compiler = SchemaCompiler(given, fmt.field, fmt.field, None, True, _STEPS_PER_REQUEST // 3)
        return _compile_to_fit([compiler], None, MAX_SIZE * 3 / 4)[0]
    began = time.thread_time()
    try:
        rule, definitions = _text_rule(fmt)
        if reason := compile_error(byte_matcher(rule, definitions)):
            raise ValueError(reason)
    except ValueError as error:
        raise invalid(fmt.field, f"it cannot be enforced: {error}") from error
    if fmt.kind == "choice":
        return Constraint(rule, definitions, check=partial(_check_choice, frozenset(fmt.value)))
    steps = (time.thread_time() - began) / STEP_SECONDS
    return Constraint(rule, check=partial(_check_match, rule, steps, fmt.field))


def compile_tools(
    tools: list[tuple[dict[str, Any], str]], style: Style, answer: Constraint | None
) -> list[Constraint]:
    """Takes (function, field name) pairs. The results fit in one grammar with `answer`."""
    steps = min(_STEPS_PER_SCHEMA, _STEPS_PER_REQUEST // max(len(tools), 1))
    compilers = []
    for function, name in tools:
        given = _NO_ARGUMENTS if function.get("parameters") is None else function["parameters"]
        check_limits(given, name)
        is_strict = bool(function.get("strict"))
        compilers.append(SchemaCompiler(given, name, f"{name}.parameters", style, is_strict, steps))
    return _compile_to_fit(compilers, answer, MAX_SIZE - (answer.size if answer else 0))


def _compile_to_fit(
    compilers: list[SchemaCompiler], answer: Constraint | None, max_size: float
) -> list[Constraint]:
    """If the schemas do not fit together, relaxes the innermost values of the largest ones."""
    results = [compiler.compile(max_size) for compiler in compilers]
    while True:
        for index, share in _size_shares(compilers, results, max_size).items():
            if share < results[index].size:
                results[index] = compilers[index].compile(share)
        if not (reason := _trial_error(results, answer)):
            return results
        if max_size < 1:
            raise invalid(compilers[0].field, f"it cannot be enforced: {reason}")
        max_size = min(max_size, sum(result.size for result in results)) // 2


def _size_shares(
    compilers: list[SchemaCompiler], results: list[Constraint], max_size: float
) -> dict[int, float]:
    """Shares out the size: strict tools first, then the smallest, so that few tools are relaxed."""
    shares = {}
    for is_strict in (True, False):
        indexes = [i for i, compiler in enumerate(compilers) if compiler.is_strict == is_strict]
        for done, index in enumerate(sorted(indexes, key=lambda i: results[i].size)):
            later = len(indexes) - done - 1
            offer = max(max_size - later * _MIN_TOOL_SIZE, max_size / (later + 1))
            shares[index] = min(results[index].size, offer)
            max_size -= shares[index]
    return shares


def _trial_error(results: list[Constraint], answer: Constraint | None) -> str:
    parts = [*results, *filter(None, [answer])]
    # The literals stand in for the markers around each tool's arguments, with some to spare.
    calls = [f'"{index}a" "{index}b" {each.rule}' for index, each in enumerate(parts)]
    padding = " ".join(f'"{index}c"' for index in range(100))
    lines = dict.fromkeys(line for each in parts for line in each.definitions.split("\n"))
    # The trial vocabulary is bytes only, so token 256 stands in for every special token.
    definitions = _SPECIAL_TOKEN.sub("<[256]>", "\n".join(lines))
    return compile_error(byte_matcher("\n | ".join([padding, *calls]), definitions))


def _text_rule(fmt: OutputFormat) -> tuple[str, str]:
    """Returns the rule, and the lines that it refers to."""
    if fmt.kind == "regex":
        return f"/{regex_to_lark(fmt.value, 'dw')}/" if fmt.value else '""', ""
    if fmt.kind == "grammar":
        return nested_grammar(fmt.value), ""
    # As one terminal, since llguidance compares all pairs of a grammar's lexemes.
    definitions = Definitions()
    return definitions.finish(definitions.terminal(either(map(literal, fmt.value))))


def _check_choice(choices: frozenset[str], text: str, budget: Budget | None = None) -> str | None:
    return None if text in choices else "it is none of the choices"


def _check_match(
    rule: str, steps: float, field: str, text: str, budget: Budget | None = None
) -> str | None:
    """Compiles the rule again, at a cost of `steps`, as a matcher is too large to keep."""
    budget = budget or Budget(CHECK_STEPS)
    try:
        budget.spend(steps)
        is_match = matches(byte_matcher(rule), text, budget)
    except TooCostly:
        return None  # the worker has matched the same text to the same rule
    return None if is_match else f"it does not match `{field}`"


def check_limits(value: Any, field: str) -> None:
    check_nesting(value, field)
    if len(msgspec.json.encode(value)) > MAX_SCHEMA_BYTES:
        raise invalid(field, f"it is over the limit of {MAX_SCHEMA_BYTES >> 20} MiB")
