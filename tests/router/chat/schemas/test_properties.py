"""Random schemas and values, with the `jsonschema` package as the oracle."""

import json
import random
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.chat.schemas.emit.tagged_rules import TaggedArguments
from router.errors import RequestError
from tests.support.constraints import EOS, STYLES, compile_format, compile_tool

KEYS = ["a", "ab", "b", "é", 'q"\n', "x/1", "😀"]
TEXTS = [
    "",
    "a",
    "ab",
    "abc",
    "b1",
    "5",
    "null",
    "[1]",
    "é😀",
    "\x1b[0m\x7f",
    'a/"\\\n',
    "<a>\n</p",
]
NUMBERS = [0, -0.0, 1, 1.0, 2, 3, -3, 6, 10, 12.0, 99, 0.5, -2.25, 1e-5, 1e5, 2**53 + 1, 1.5e20]
PATTERNS = ["^a", "b$", "^[a-z]*$", r"^(a|b[0-9])+$", "[^a]", "é|😀", "^(?!ab)", r"(a)\1|b"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
RUNS = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def some(rng, items, most=3):
    return rng.sample(items, rng.randint(1, most))


def any_value(rng, depth=2):
    kind = rng.randrange(5 if depth else 3)
    if kind == 3:
        return [any_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 4:
        return {key: any_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(3))}
    return rng.choice([TEXTS, NUMBERS, [None, True, False]][kind])


def any_schema(rng, depth, kind=None, is_inside=False):
    """References appear only in nested values, so that none can loop without consuming input."""
    if not kind and rng.random() < 0.12:
        return rng.choice([True, False, {}, *[{"$ref": "#"}, {"$ref": "#/$defs/d"}] * is_inside])
    kind = kind or rng.choice(TYPES if depth else TYPES[:5])

    def inner():
        return any_schema(rng, max(depth - 1, 0), is_inside=True)

    def beside():
        return any_schema(rng, depth - 1, rng.choice([kind, kind, None]), is_inside)

    def number():
        return rng.choice(NUMBERS)

    def count():
        return rng.randrange(4)

    numeric = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number)
    numeric["multipleOf"] = lambda: rng.choice([2, 3, 0.5, 0.25])
    own = {
        "integer": numeric,
        "number": numeric,
        "string": {"minLength": count, "maxLength": count, "pattern": lambda: rng.choice(PATTERNS)},
        "array": {
            **dict.fromkeys(["items", "contains", "unevaluatedItems"], inner),
            **dict.fromkeys(["minItems", "maxItems", "minContains", "maxContains"], count),
            "prefixItems": lambda: [inner() for _ in range(rng.randint(1, 3))],
            "uniqueItems": lambda: True,
        },
        "object": {
            "properties": lambda: {key: inner() for key in some(rng, KEYS, 4)},
            "required": lambda: some(rng, KEYS[:4], 2),
            "additionalProperties": lambda: rng.choice([False, inner()]),
            "unevaluatedProperties": lambda: rng.choice([False, inner()]),
            "patternProperties": lambda: {key: inner() for key in some(rng, PATTERNS, 2)},
            "propertyNames": lambda: any_schema(rng, 0, "string"),
            "dependentRequired": lambda: {rng.choice(KEYS): some(rng, KEYS, 2)},
            "minProperties": count,
            "maxProperties": count,
        },
    }.get(kind, {})
    usual = {"properties": 0.8, "required": 0.4, "items": 0.6, "additionalProperties": 0.4}
    schema = {key: draw() for key, draw in own.items() if rng.random() < usual.get(key, 0.18)}
    general = {
        "enum": lambda: [any_value(rng) for _ in range(4)],
        "const": lambda: any_value(rng),
    }
    if depth:
        general |= dict.fromkeys(["not", "if", "then", "else"], beside)
        general |= dict.fromkeys(["anyOf", "oneOf", "allOf"], lambda: [beside(), beside()])
    schema |= {key: draw() for key, draw in general.items() if rng.random() < 0.08}
    if rng.random() < 0.8:
        schema["type"] = kind if rng.random() < 0.8 else sorted({kind, rng.choice(TYPES)})
    return schema


def likely_value(rng, schema, depth=3):
    """Follows the schema loosely, so that valid and nearly valid values are both common."""
    if not isinstance(schema, dict) or not depth or rng.random() < 0.05:
        return any_value(rng, min(depth, 1))
    for keyword in ("anyOf", "oneOf", "allOf"):
        branch = rng.choice(schema.get(keyword, [None]))
        schema = branch | schema if isinstance(branch, dict) else schema
    if "const" in schema or "enum" in schema:
        return schema["const"] if "const" in schema else rng.choice(schema["enum"])
    kind = schema.get("type", "object" if "properties" in schema else rng.choice(TYPES))
    kind = rng.choice(kind) if isinstance(kind, list) else kind
    if kind == "object":
        named = schema.get("properties", {})
        keys = [key for key in KEYS if rng.random() < (0.5 if key in named else 0.08)]
        return {
            key: likely_value(rng, named.get(key, schema.get("additionalProperties")), depth - 1)
            for key in keys + schema.get("required", [])
        }
    if kind == "array":
        each = [*schema.get("prefixItems", []), *[schema.get("items")] * 3]
        return [likely_value(rng, own, depth - 1) for own in each[: rng.randrange(4)]]
    pools = {"null": [None], "boolean": [True, False], "string": TEXTS}
    return rng.choice(pools.get(kind, NUMBERS))


def quoted(rng, text, is_key=False):
    def escaped(letter):
        ways = [json.dumps(letter, ensure_ascii=False)[1:-1]] + ["\\/"] * (letter == "/")
        if not (is_key and " " <= letter <= "~"):
            units = letter.encode("utf-16-be").hex(" ", 2).split()
            ways.append("".join(f"\\u{rng.choice([unit, unit.upper()])}" for unit in units))
        return rng.choice(ways)

    return f'"{"".join(map(escaped, text))}"'


def serialized(rng, value, has_exponents):
    """Writes the value as JSON, with a random key order and random escapes."""

    def joined(opening, parts, closing):
        space = rng.choice(["", " ", "\n  "])
        return opening + space + f",{space}".join(parts) + space + closing

    def write(value):
        if isinstance(value, dict):
            pairs = rng.sample(list(value.items()), len(value))
            return joined("{", [f"{quoted(rng, k, True)}: {write(v)}" for k, v in pairs], "}")
        if isinstance(value, list):
            return joined("[", map(write, value), "]")
        if isinstance(value, str):
            return quoted(rng, value)
        if value is None or isinstance(value, bool):
            return json.dumps(value)
        number = Decimal(repr(value))
        ways = [f"{number:f}", *[f"{number:e}", f"{number:E}"] * has_exponents]
        return rng.choice(ways if value != 2**53 + 1 else ways[:1])

    return write(value)


def draw_tool(rng):
    schema = any_schema(rng, 2, "object") | {"type": "object"}
    return schema | {"$defs": {"d": any_schema(rng, 1)}}


def as_arguments(rng, compiled, value, has_exponents):
    """The parts of a call, and the arguments that a parser would read from them."""
    parts, read = [], {}
    for key, item in rng.sample(list(value.items()), len(value)):
        is_string = isinstance(item, str)
        text = item if is_string else serialized(rng, item, has_exponents)
        if compiled.style.python_literals and text in ("true", "false", "null") and not is_string:
            text = rng.choice([text, repr(item)])
        parts += compiled.argument(key, text, is_string)
        is_marked = compiled.style.before_text != compiled.style.before_json
        if is_marked:
            read[key] = json.dumps(text) if is_string else text
        else:
            read[key] = compiled.constraint.value_parser.parse(key, text, read)
            assert (
                not compiled.constraint.value_parser.is_text(key) or json.loads(read[key]) == text
            )
    return parts, {key: json.loads(text) for key, text in read.items()}


def could_be_either(item):
    """Whether it is a string with the same raw text as another value."""
    return item in ("5", "null", "[1]")


def assert_grammar_agrees_with_oracle(seed, style):
    rng = random.Random(seed)
    schema = draw_tool(rng)
    oracle, compiled = jsonschema.Draft202012Validator(schema), compile_tool(schema, style)
    has_exponents = "multipleOf" not in json.dumps(schema)
    for _ in range(25):
        value = likely_value(rng, schema)
        if not isinstance(value, dict):
            continue
        is_valid, read = oracle.is_valid(value), value
        if isinstance(compiled.style, TaggedArguments):
            parts, read = as_arguments(rng, compiled, value, has_exponents)
        else:
            parts = [serialized(rng, value, has_exponents)]
        case = json.dumps(schema), parts, compiled.unenforced
        if compiled.unenforced != ("tools[0].parameters",):
            assert (compiled.check(json.dumps(value)) is None) == is_valid, case
        if is_valid:
            assert compiled.accepts(*parts), case
            has_choices = "Of" in case[0] or "if" in schema or "not" in schema
            for key, item in value.items():
                is_same = json.dumps(read[key]) == json.dumps(item) or read[key] == item
                assert is_same or could_be_either(item) or has_choices, case
        elif not oracle.is_valid(read):
            assert compiled.unenforced or not compiled.accepts(*parts), case


def random_walk(rng, matcher):
    """A random text that the grammar allows, or None if it does not end soon."""
    matcher, written = matcher.deep_copy(), []
    while len(written) < 300:
        mask = matcher.compute_bitmask()
        allowed = [token for token in range(EOS + 1) if mask[token // 8] >> token % 8 & 1]
        assert allowed and not matcher.is_error(), (bytes(written), matcher.get_error())
        closers = [token for token in allowed if token == EOS or token in b'"]},']
        token = rng.choice(closers if closers and rng.random() < 0.6 else allowed)
        if token == EOS:
            return bytes(written).decode()
        assert matcher.consume_token(token)
        written.append(token)
    return None


def assert_writes_only_valid_values(seed):
    rng = random.Random(seed)
    schema = any_schema(rng, 2, rng.choice(TYPES[2:])) | {"$defs": {"d": any_schema(rng, 1)}}
    oracle = jsonschema.Draft202012Validator(schema)
    try:
        compiled = compile_format(schema)
    except RequestError as error:
        assert "no value is valid" in error.message
        assert not any(oracle.is_valid(likely_value(rng, schema)) for _ in range(30)), schema
        return
    for text in filter(None, (random_walk(rng, compiled.matcher) for _ in range(4))):
        assert compiled.unenforced or compiled.check(text) is None, (json.dumps(schema), text)


@pytest.mark.parametrize("style", STYLES)
@settings(RUNS, max_examples=40)
@given(st.integers(0, 2**32))
def test_valid_arguments_pass_in_any_order_and_spelling_and_others_do_not(style, seed):
    assert_grammar_agrees_with_oracle(seed, style)


@settings(RUNS, max_examples=80)
@given(st.integers(0, 2**32))
def test_a_formats_grammar_has_no_dead_end_and_writes_only_valid_values(seed):
    assert_writes_only_valid_values(seed)


@RUNS
@given(
    st.lists(
        st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**30), 10**30),
        min_size=3,
    ),
    st.sampled_from(["integer", "number"]),
    st.sampled_from(["minimum", "exclusiveMinimum"]),
    st.sampled_from(["maximum", "exclusiveMaximum"]),
)
def test_bounds_hold_exactly_in_plain_and_scientific_notation(numbers, kind, lower, upper):
    exact = {Decimal(repr(number)): number for number in numbers}
    low, high = sorted(Decimal(repr(number)) for number in numbers[:2])
    compiled = compile_format(
        {"anyOf": [{"type": kind, lower: exact[low], upper: exact[high]}, {"const": ""}]}
    )
    for number in {*exact, low + 1, high - 1, (low + high) / 2}:
        is_valid = (
            (low < number or (low == number and lower == "minimum"))
            and (number < high or (number == high and upper == "maximum"))
            and (kind == "number" or number == number.to_integral_value())
        )
        fits_a_double = Decimal(repr(float(number))) == number
        for text in [f"{number:f}", *[repr(float(number))] * fits_a_double]:
            assert compiled.accepts(text) == is_valid, text
