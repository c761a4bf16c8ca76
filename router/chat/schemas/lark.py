"""Helpers that write llguidance's Lark syntax, and try grammars out on a vocabulary of bytes.

llguidance's lexer takes the longest lexeme and never backtracks. So if two lexemes can begin at the
same position, neither may be able to extend into the text that follows the other.
"""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from xxhash import xxh3_64_hexdigest

from baton.grammar import LIMITS, summarize_error
from router.chat.schemas.budget import Budget, TooCostly

ANY_TEXT = "/(?s:.*)/"
# llguidance compiles rules by native recursion, and overflows its stack at about 3,000 levels.
MAX_DEPTH = 800
COMPILE_STEPS = 150  # the `Budget` steps that compiling a small grammar costs

# These limits suffice for any usual pattern, and run out within tens of milliseconds.
_SMALL_LIMITS = LLParserLimits(
    initial_lexer_fuel=400_000, max_lexer_states=20_000, verbose_errors=False
)
_LINE_BREAKS = re.compile("[\x7f\x85\u2028\u2029]")
_OWN = "s_\0"  # a placeholder for the name prefix, which is a hash of all the rules
_OWN_NAME = re.compile(f"{_OWN}[0-9]+")
_CHUNK = 1024


def literal(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", quoted)


def either(choices: Iterable[str]) -> str:
    unique = list(dict.fromkeys(choices))
    return unique[0] if len(unique) == 1 else f"({' | '.join(unique)})"


def repeated(atom: str, least: int, most: int | None) -> str:
    return '""' if most == 0 else f"{atom}{{{least},{'' if most is None else most}}}"


class Definitions:
    """Named rules and terminals. Names are content hashes, so constraints can share a grammar."""

    def __init__(self) -> None:
        self._terminals: dict[str, str] = {}
        self._shared: dict[str, str] = {}
        self._rules: dict[str, str] = {}

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = f"S_{digest(body).upper()}"
        return self._terminals[body]

    def share(self, name: str, body: str) -> None:
        """Defines a rule that is identical in every constraint that uses its name."""
        self._shared[name] = body

    def new_name(self) -> str:
        name = f"{_OWN}{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define(self, name: str, choices: list[str], has_state: bool = False) -> None:
        self._rules[name] = f"{name}{'::_' * has_state}: {' | '.join(choices)}"

    def rule(self, choices: list[str], has_state: bool = False) -> str:
        name = self.new_name()
        self.define(name, choices, has_state)
        return name

    def is_too_deep(self, start: str) -> bool:
        uses = {
            name: [(used, 2) for used in _OWN_NAME.findall(line)]
            for name, line in self._rules.items()
        }
        return any(depth(uses, name) > MAX_DEPTH for name in _OWN_NAME.findall(start))

    def finish(self, start: str) -> tuple[str, str]:
        """Returns `start` with its final rule names, and the lines that define them."""
        own = "\n".join(self._rules.values())
        prefix = f"s_{digest(own)}_"
        lines = [f"{name}: {body}" for body, name in self._terminals.items()]
        lines += [f"{name}: {body}" for name, body in self._shared.items()]
        text = "\n".join(filter(None, [*lines, own.replace(_OWN, prefix)]))
        return start.replace(_OWN, prefix), text


def digest(text: str) -> str:
    return xxh3_64_hexdigest(text.encode())


def depth(uses: Mapping[str, list[tuple[str, int]]], start: str) -> int:
    """Estimates llguidance's recursion depth. `uses` maps a rule to (used rule, depth) pairs."""
    seen, deepest = {start}, 0
    stack = [(iter(uses.get(start, ())), 0)]
    while stack:
        names, level = stack[-1]
        name, levels = next((pair for pair in names if pair[0] not in seen), ("", 0))
        if name:
            seen.add(name)
            stack.append((iter(uses.get(name, ())), level + levels))
            deepest = max(deepest, level + levels)
        else:
            stack.pop()
    return deepest


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


def byte_matcher(rule: str, definitions: str = "", is_small: bool = False) -> LLMatcher:
    """A matcher whose tokens are bytes."""
    limits = _SMALL_LIMITS if is_small else LIMITS
    return LLMatcher(_bytes(), f"start: {rule}\n{definitions}", log_level=0, limits=limits)


def compile_error(matcher: LLMatcher) -> str:
    reason = summarize_error(matcher.get_error()) if matcher.is_error() else ""
    return "it is too much for one grammar" if reason.startswith("panic") else reason


def matches(start: LLMatcher, text: str, budget: Budget) -> bool:
    matcher, data = start.deep_copy(), text.encode(errors="replace")
    budget.spend(10)
    for at in range(0, len(data), _CHUNK):
        chunk = list(data[at : at + _CHUNK])
        budget.spend(len(chunk) / 4)
        if matcher.try_consume_tokens(chunk) < len(chunk):
            break
    else:
        if matcher.is_accepting():
            return True
    if matcher.is_error():
        raise TooCostly
    return False
