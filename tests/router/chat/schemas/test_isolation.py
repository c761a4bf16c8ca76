import pytest

from router.chat.prompt_encoder import Prompt, PromptEncoder
from router.chat.schemas import isolation
from router.chat.schemas.budget import CHECK_STEPS, FinalChecks
from router.chat.schemas.isolation import format_constraint, tool_constraints
from router.errors import RequestError
from router.request import Delta, OutputFormat, Request
from tests.support.constraints import STYLES, CompiledConstraint, compile_format, compile_tool


def test_many_choices_are_one_lexeme_and_compile_within_the_limits():
    choices = [f"{n:x}" for n in range(120_000)]
    constraint = format_constraint(OutputFormat("choice", choices, "format")).value
    assert constraint.definitions.startswith(f"{constraint.rule}: ")
    assert constraint.rule.isupper()
    assert (constraint.check("1d4bf"), constraint.check("g")) == (None, "it is none of the choices")


def test_a_choice_may_be_empty_or_begin_another():
    compiled = compile_format(["", "a", "ab", 'é"\n'], "choice")
    texts = ("", "a", "ab", 'é"\n', "b", "aa")
    assert [compiled.accepts(text) for text in texts] == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    "limits", [{"_GRAMMAR_SECONDS": 0.05}, {"_MEMORY": (8 << 20,), "_GRAMMAR_SECONDS": 60}]
)
def test_a_regex_that_is_too_costly_to_compile_is_refused(monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setattr(isolation, name, value)
    with pytest.raises(RequestError, match=r"`format`.*compiling it takes over"):
        format_constraint(OutputFormat("regex", "a?" * 10_000, "format"))


def test_a_compile_that_runs_out_of_memory_is_given_more(monkeypatch):
    monkeypatch.setattr(isolation, "_MEMORY", (1 << 20, 256 << 20))
    assert format_constraint(OutputFormat("regex", "a?" * 4000, "format")).value.rule


def test_a_constraint_comes_back_whole_however_long_its_chain_of_references():
    chain = {f"d{n}": {"properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}} for n in range(600)}
    own = {"id": {"pattern": "^x+$"}, "day": {"format": "date"}, "n": {"type": "integer"}}
    schema = {"$defs": chain | {"d600": {}}, "properties": own | {"a": {"$ref": "#/$defs/d0"}}}
    style, closing = STYLES["qwen"]
    function = {"name": "f", "parameters": schema, "strict": True}
    (constraint,), held_bytes = tool_constraints([(function, "tools[0]")], style, None)
    assert CompiledConstraint(constraint, style, closing).accepts_value({"id": "xx"})
    assert constraint.check('{"id": "xx", "day": "2024-02-29"}') is None
    assert "id.pattern" in constraint.check('{"id": "y"}')
    assert "day.format" in constraint.check('{"day": "2023-02-29"}')
    assert constraint.value_parser.parse("n", "5", {}) == "5"
    assert held_bytes > 600 * 500


def test_too_many_patterns_on_one_string_are_relaxed():
    compiled = compile_format({"allOf": [{"pattern": f"p{n}"} for n in range(500)]})
    assert len(compiled.unenforced) == 500


def test_a_deep_parts_path_is_shortened():
    schema = {"typo": 1}
    for _ in range(25):
        schema = {"properties": {"k" * 100: schema}}
    (path,) = compile_tool(schema).unenforced
    assert path.endswith(".typo")
    assert len(path) < 600


def test_all_the_choices_of_a_request_share_the_steps_of_their_final_checks():
    final, given = FinalChecks(choices=128), []

    def costly(text, budget):
        given.append(budget.left)
        budget.charge(CHECK_STEPS)

    for _ in range(128):
        final.run(costly, "x" * 100)
    assert sum(given) < 25_000


@pytest.mark.parametrize(("stop_tokens", "is_checked"), [([], False), ([ord("b")], True)])
def test_a_regex_is_matched_again_only_if_a_stop_can_cut_it(tiny, stop_tokens, is_checked):
    fmt = OutputFormat("regex", "abc", "format", may_be_cut=True)
    request = Request(prompt="", prompt_field="", format=fmt, stop_tokens=stop_tokens)
    processor = PromptEncoder(tiny).reply_spec(request, Prompt([], [])).new_processor()
    processor.push(ord("a"), Delta(0))
    assert bool(processor.violation()) == is_checked
