"""Runs constraints as a worker would, over a vocabulary of bytes and a few special tokens."""

import json
from dataclasses import dataclass
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from baton.grammar import LIMITS, SLICES
from router.chat.schemas import constraints
from router.chat.schemas.compiler import JsonArguments
from router.chat.schemas.emit.tagged_rules import TaggedArguments
from router.request import OutputFormat

KEY, KEY_END, VALUE, VALUE_END, BAR, CLOSE, EOS = range(256, 263)

# Each style of arguments, with what closes its call.
STYLES = {
    "json": (JsonArguments(), ("}",)),
    "json before a token": (JsonArguments(), (CLOSE,)),
    "qwen": (
        TaggedArguments(("<parameter=",), (">\n",), (">\n",), ("\n</parameter>\n",), True),
        ("</function>",),
    ),
    "glm": (
        TaggedArguments((KEY,), (KEY_END, "\n", VALUE), (KEY_END, "\n", VALUE), (VALUE_END, "\n")),
        (CLOSE,),
    ),
    "glm as text": (
        TaggedArguments(
            ("<arg_key>",),
            ("</arg_key><arg_value>",),
            ("</arg_key><arg_value>",),
            ("</arg_value>",),
        ),
        ("</tool_call>",),
    ),
    "dsml": (
        TaggedArguments(
            ("<", BAR, 'parameter name="'),
            ('" string="true">',),
            ('" string="false">',),
            ("</", BAR, "parameter>\n"),
        ),
        ("</", BAR, "invoke>"),
    ),
}


@cache
def tokenizer():
    return LLTokenizer.from_tiktoken(
        encoder={bytes([byte]): byte for byte in range(256)},
        special_tokens={f"<|{token}|>": token for token in range(256, EOS + 1)},
        pattern=r"(?s:.)",
        eos_token=EOS,
        slices=SLICES,
    )


def tokens(parts):
    return [t for part in parts for t in ([part] if isinstance(part, int) else part.encode())]


def matcher_of(constraint, closing=()):
    end = " ".join(f"<[{part}]>" if isinstance(part, int) else json.dumps(part) for part in closing)
    grammar = f"start: ({constraint.rule}) {end}\n{constraint.definitions}"
    matcher = LLMatcher(tokenizer(), grammar, log_level=0, limits=LIMITS)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


@dataclass
class CompiledConstraint:
    """A constraint in its grammar. `style` is None for a format."""

    constraint: object
    style: object = None
    closing: tuple = ()

    def __post_init__(self):
        self.matcher = matcher_of(self.constraint, self.closing)
        self.unenforced, self.check = self.constraint.unenforced, self.constraint.check

    def accepts(self, *parts):
        matcher, wanted = self.matcher.deep_copy(), tokens([*parts, *self.closing])
        taken = matcher.try_consume_tokens(wanted)
        assert not matcher.is_error(), matcher.get_error()
        return taken == len(wanted) and matcher.is_accepting()

    def argument(self, key, text, is_string=True):
        between = self.style.before_text if is_string else self.style.before_json
        return [*self.style.before_key, key, *between, text, *self.style.after_value]

    def accepts_value(self, value):
        if not isinstance(self.style, TaggedArguments):
            return self.accepts(json.dumps(value))
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in value.items()}
        arguments = (self.argument(k, texts[k], isinstance(v, str)) for k, v in value.items())
        return self.accepts(*(part for argument in arguments for part in argument))


def compile_tool(schema, style="json", strict=False):
    own, closing = STYLES[style]
    function = {"name": "f", "parameters": schema, "strict": strict}
    (constraint,) = constraints.compile_tools([(function, "tools[0]")], own, None)
    return CompiledConstraint(constraint, own, closing)


def compile_format(value, kind="json"):
    return CompiledConstraint(constraints.compile_format(OutputFormat(kind, value, "format")))
