"""What a schema's grammar lets a model write, and which keywords it reports as not enforced."""

import json
from decimal import Decimal

import pytest

from router.errors import RequestError
from tests.support.constraints import STYLES, compile_format, compile_tool, tokens

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
READ = {
    "type": "object",
    "properties": {"path": STRING, "offset": INTEGER, "limit": INTEGER},
    "required": ["path"],
}
TAGGED = ["qwen", "glm", "glm as text"]


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


@pytest.mark.parametrize("style", STYLES)
def test_arguments_come_in_any_order_at_any_depth(style):
    compiled = compile_tool(closed(outer=READ, first=INTEGER), style)
    assert compiled.accepts_value({"first": 1, "outer": {"limit": 20, "offset": 300, "path": "a"}})
    assert not compiled.accepts_value({"first": 1, "outer": {"limit": 20, "offset": 300}})
    assert compiled.unenforced == ()


def test_a_declared_key_comes_once_and_in_one_spelling():
    compiled = compile_tool(READ)
    assert compiled.accepts('{"path": "a", "other": 1, "limit": 2}')
    assert not compiled.accepts('{"path": "a", "limit": 2, "limit": 3}')
    assert not compiled.accepts('{"path": "a", "other": 1, "path": "b"}')
    assert not compiled.accepts('{"path": "a", "\\u006cimit": "x"}')
    tagged = compile_tool(READ, "qwen")
    assert not tagged.accepts(*tagged.argument("path", "a"), *tagged.argument("path", "b"))


@pytest.mark.parametrize("count", [64, 65, 300])
def test_an_object_with_many_keys_takes_them_in_any_order(count):
    keys = [f"key{index}" for index in range(count)]
    compiled = compile_tool(closed(**dict.fromkeys(keys, INTEGER)))
    assert compiled.accepts_value(dict.fromkeys(keys[::-1], 1))
    assert not compiled.accepts_value({keys[-1]: "text"})
    assert compiled.check(f'{{"{keys[-1]}": 1, "{keys[-1]}": 2}}').endswith("it comes twice")


def test_a_format_keeps_its_declared_order():
    compiled = compile_format(READ | {"additionalProperties": False})
    assert compiled.accepts('{"path": "a", "offset": 1, "limit": 2}')
    assert compiled.accepts('{"path": "a", "limit": 2}')
    assert not compiled.accepts('{"path": "a", "limit": 2, "offset": 1}')


@pytest.mark.parametrize("text", ["\x1b[31mred", "\x00\x7f", "a/b", "é😀", '\b\f\n\r\t"\\'])
def test_a_string_may_have_every_escape(text):
    spellings = [json.dumps(text), json.dumps(text, ensure_ascii=False).replace("/", "\\/")]
    for schema in (STRING, {"enum": [text, "x"]}, {"type": "string", "maxLength": len(text)}):
        assert all(map(compile_format(schema).accepts, spellings))
    assert not compile_format({"enum": [text]}).accepts(json.dumps(text[1:]))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"propertyNames": {"pattern": "^[a-c]$"}}, {"a": 1}, {"d": 1}),
        ({"items": {"enum": [1, 2]}, "uniqueItems": True}, [2, 1], [1, 1]),
        ({"type": "string", "format": "path"}, "/a b", 1),
        ({"type": "string", "format": "binary"}, "\x00", 1),
        ({"type": "string", "format": "uri-reference"}, "../a#b", "a b"),
        ({"type": "string", "format": "date"}, "2024-02-29", "2023-02-29"),
        ({"type": "string", "pattern": "^(?!a).$"}, "b", "a"),
        ({"oneOf": [STRING, {"minLength": 2}]}, "a", "ab"),
        ({"not": {"enum": ["a", 1]}}, "b", "a"),
        ({"if": STRING, "then": {"maxLength": 1}, "else": INTEGER}, 12, "ab"),
        ({"const": 2**53 + 1}, 2**53 + 1, 2**53),
        ({"type": "string", "nullable": True}, None, 1),
        ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
    ],
)
def test_the_grammar_enforces_each_keyword(schema, valid, invalid):
    compiled = compile_format(schema)
    assert (compiled.accepts_value(valid), compiled.accepts_value(invalid)) == (True, False)
    assert compiled.unenforced == ()


@pytest.mark.parametrize("style", STYLES)
def test_required_keys_may_be_named_only_inside_a_choice(style):
    schema = closed(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    compiled = compile_tool(schema, style)
    values = [{"a": 1}, {"b": 1}, {}, {"a": 1, "b": 1}, {"a": [1]}]
    assert list(map(compiled.accepts_value, values)) == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("awkward", "keyword", "valid", "breaks_it", "breaks_another"),
    [
        ({"items": STRING, "uniqueItems": True}, "uniqueItems", ["a"], ["a", "a"], [1]),
        ({"maxLength": 2, "pattern": r"(.)\1"}, "pattern", "aa", "ab", "aaa"),
        ({"maxItems": 2, "contains": STRING}, "contains", ["a"], [1], ["a", 1, 2]),
        ({"maxLength": 2, "format": "regex"}, "format", "a*", "(", "abc"),
    ],
)
def test_a_keyword_that_no_grammar_can_enforce_is_relaxed_alone(
    awkward, keyword, valid, breaks_it, breaks_another
):
    compiled = compile_tool(closed(a=awkward, b=INTEGER) | {"required": ["a"]})
    assert compiled.unenforced == (f"tools[0].parameters.properties.a.{keyword}",)
    assert compiled.accepts_value({"a": valid}) and compiled.check(json.dumps({"a": valid})) is None
    assert compiled.accepts_value({"a": breaks_it})
    assert compiled.unenforced[0] in compiled.check(json.dumps({"a": breaks_it}))
    for value in ({"a": breaks_another}, {"a": valid, "b": "x"}, {"a": valid, "c": 1}, {}):
        assert not compiled.accepts_value(value)


def test_keys_of_several_branches_count_as_evaluated():
    branches = [{"properties": {key: INTEGER}, "required": [key]} for key in "ab"]
    compiled = compile_tool({"anyOf": branches, "unevaluatedProperties": False})
    assert (compiled.accepts_value({"a": 1, "b": 2}), compiled.accepts_value({"a": 1, "c": 2})) == (
        True,
        False,
    )


def test_a_misspelt_keyword_is_reported_and_an_annotation_is_not():
    schema = {"type": "object", "title": "A", "x-order": 1, "requierd": ["a"]}
    assert compile_format(schema).unenforced == ("format.requierd",)


@pytest.mark.parametrize(
    ("broken", "keyword"),
    [
        ({"type": "strng"}, "type"),
        ({"$ref": "#/$defs/absent"}, "$ref"),
        (
            {"$dynamicRef": "#n", "$defs": {key: {"$dynamicAnchor": "n"} for key in "ab"}},
            "$dynamicRef",
        ),
        ({"pattern": "("}, "pattern"),
        ({"required": True}, "required"),
        ({"minimum": "1"}, "minimum"),
    ],
)
def test_a_malformed_keyword_is_refused_only_in_a_strict_schema(broken, keyword):
    schema = closed(a=broken, b=INTEGER)
    compiled = compile_tool(schema)
    assert compiled.unenforced == (f"tools[0].parameters.properties.a.{keyword}",)
    assert (compiled.accepts_value({"a": "x"}), compiled.accepts_value({"b": "x"})) == (True, False)
    for compile_strictly in (compile_format, lambda schema: compile_tool(schema, strict=True)):
        with pytest.raises(RequestError) as refusal:
            compile_strictly(schema)
        assert f"`{keyword}` at `" in refusal.value.message


@pytest.mark.parametrize("style", TAGGED)
def test_the_schema_decides_a_tagged_values_type(style):
    schema = {
        "properties": {"text": STRING, "number": INTEGER, "either": {"type": ["string", "null"]}},
        "patternProperties": {"^n_": INTEGER},
        "additionalProperties": STRING,
    }
    read = compile_tool(schema, style).constraint.value_parser.parse
    keys = ["text", "number", "either", "n_more", "more"]
    assert [json.loads(read(key, "5", {})) for key in keys] == ["5", 5, "5", 5, "5"]
    assert read("either", "null", {}) == "null"


@pytest.mark.parametrize("style", TAGGED)
def test_an_earlier_argument_can_decide_a_tagged_values_type(style):
    choices = [closed(kind={"const": "name"}, id=STRING), closed(kind={"const": "n"}, id=INTEGER)]
    read = compile_tool({"oneOf": choices}, style).constraint.value_parser.parse
    assert [read("id", "5", {"kind": kind}) for kind in ('"name"', '"n"')] == ['"5"', "5"]


def test_combinators_that_multiply_cost_a_bounded_amount_and_are_still_checked():
    choices = [{"oneOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(40)]
    optional = {"anyOf": [INTEGER, {"type": "null"}]}
    compiled = compile_tool({"properties": {"n": closed(m=optional)}, "allOf": choices})
    assert {path.rpartition(".")[2] for path in compiled.unenforced} == {"oneOf"}
    valid = {f"a{i}": 1 for i in range(40)}
    assert [compiled.accepts_value(valid | {"n": {"m": m}}) for m in (1, "x")] == [True, False]
    assert compiled.check(json.dumps(valid)) is None
    assert "allOf[39].oneOf" in compiled.check(json.dumps(valid | {"b39": 1}))


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "é" | "[" start ("," NUMBER)* "]"\nNUMBER: /[0-9]+/',
        '# A list\nroot ::= "\\u00e9"\n  | "[" root ("," number)* "]"\nnumber ::= [0-9]+',
    ],
)
def test_a_clients_grammar_may_be_lark_or_gbnf(grammar):
    compiled = compile_format(grammar, "grammar")
    assert list(map(compiled.accepts, ["é", "[[é,1],23]", "[é,]", "[é"])) == [
        True,
        True,
        False,
        False,
    ]
    assert (compiled.check("[é,1]"), compiled.check("[é")) == (None, "it does not match `format`")


@pytest.mark.parametrize(
    ("grammar", "complaint"),
    [
        ("start: <[256]>", "control token"),
        ('start: "a" }', "closes nothing"),
        ('start: "a', "not closed"),
        ("start: missing", "missing"),
        ('other ::= "a"', "`root`"),
        ('root ::= ("a"', "not valid GBNF"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_reason(grammar, complaint):
    with pytest.raises(RequestError) as refusal:
        compile_format(grammar, "grammar")
    assert complaint in refusal.value.message


@pytest.mark.parametrize("style", ["qwen", "glm as text"])
@pytest.mark.parametrize(
    "limits",
    [{"maxLength": 1000}, {"maxLength": 200_000}, {"pattern": "\\S", "maxLength": 300}],
)
def test_a_string_with_a_long_limit_has_a_mask_at_every_token(style, limits):
    compiled = compile_tool(closed(body=STRING | limits), style)
    for token in tokens([*compiled.argument("body", "a\n</para> </arg_v"), *compiled.closing]):
        assert compiled.matcher.compute_bitmask()[token // 8] >> token % 8 & 1, (
            compiled.matcher.get_error()
        )
        compiled.matcher.consume_token(token)
    assert (compiled.matcher.is_accepting(), compiled.unenforced) == (True, ())


@pytest.mark.parametrize("step", ["0.5", "0.25", "0.125", "0.1", "0.05", "0.025", "0.01", "0.002"])
def test_every_multiple_of_a_fraction_may_have_any_trailing_zeros(step):
    compiled = compile_format({"type": "number", "multipleOf": float(step), "maximum": 1.5})
    for number in (Decimal(thousandths) / 1000 for thousandths in range(-300, 1700)):
        is_valid = number % Decimal(step) == 0 and number <= Decimal("1.5")
        assert compiled.accepts(f"{number:f}") == compiled.accepts(f"{number:.4f}") == is_valid, (
            number
        )


@pytest.mark.parametrize("step", [0.3, 86_400_000])
def test_a_step_with_no_small_automaton_is_left_to_the_final_check(step):
    compiled = compile_format({"type": "number", "multipleOf": step})
    assert compiled.unenforced == ("format.multipleOf",)
    assert (compiled.check(f"{step * 2}"), bool(compiled.check("1"))) == (None, True)
