"""The `pattern` and `format` keywords, as regex trees for the grammar and as tests of a string."""

import threading
from functools import cache
from typing import Any

import jsonschema_rs
from cachetools import LRUCache, cached
from llguidance import LLMatcher

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.lark import COMPILE_STEPS, Definitions, byte_matcher, matches
from router.chat.schemas.terminals.regex_parser import Group, Unsupported, parse
from router.chat.schemas.terminals.string_encoder import Escapes, StringEncoder

_MAX_PATTERN = 10_000  # characters; a longer pattern is left to the final check
_BACKTRACKING = jsonschema_rs.FancyRegexOptions(backtrack_limit=20_000, size_limit=1 << 20)
_CACHE_BYTES = 32 << 20

_MONTH_AND_DAY = (
    r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)"
    r"|02-(0[1-9]|1\d|2[0-8])"
)
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(\d{{4}}-({_MONTH_AND_DAY})|(\d\d{_FOURTH}|(00|{_FOURTH})00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{_CLOCK})"
_SPAN_OF_TIME = r"T(?=\d)(\d+H)?(\d+M)?(\d+(\.\d+)?S)?"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_WORD = f"{_HEX}{{1,4}}"
_LAST_WORDS = f"({_WORD}:{_WORD}|{_IPV4})"
_IPV6 = "|".join(
    [
        f"({_WORD}:){{6}}{_LAST_WORDS}",
        f"::({_WORD}:){{5}}{_LAST_WORDS}",
        *(f"(({_WORD}:){{0,{n}}}{_WORD})?::({_WORD}:){{{4 - n}}}{_LAST_WORDS}" for n in range(5)),
        f"(({_WORD}:){{0,5}}{_WORD})?::{_WORD}",
        f"(({_WORD}:){{0,6}}{_WORD})?::",
    ]
)
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_MAILBOX = rf'({_ATOM}(\.{_ATOM})*|"([ !#-\[\]-~]|\\[ -~])*")'


def _in_uri(more: str) -> str:
    return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"//({_in_uri(':')}*@)?(\[[\w:.]+\]|{_in_uri('')}*)(:\d*)?(/{_in_uri(':@/')}*)?"
_AFTER_PATH = rf"(\?{_in_uri(':@/?')}*)?(#{_in_uri(':@/?')}*)?"
_PATH = f"{_in_uri(':@')}{_in_uri(':@/')}*"
_URI = rf"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|/?({_PATH})?){_AFTER_PATH}"
_RELATIVE = f"({_AUTHORITY}|/({_PATH})?|({_in_uri('@')}+(/{_in_uri(':@/')}*)?)?){_AFTER_PATH}"
_POINTER = "(/([^~]|~[01])*)?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(\d+W|(?=[\dT])(\d+Y)?(\d+M)?(\d+D)?(|{_SPAN_OF_TIME}))",
    "email": rf"{_MAILBOX}@({_HOST}|\[({_IPV4}|IPv6:[0-9a-fA-F:.]+)\])",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d*)(#|{_POINTER})",
}
_CHECKED_FORMATS = {"idn-email", "idn-hostname", "iri", "iri-reference", "uri-template", "regex"}


class Pattern:
    """`tree` is None if a grammar cannot enforce the pattern. Then only the final check does."""

    def __init__(self, label: str, tree: Group | None, *, is_format: bool = False) -> None:
        self.label, self.tree, self.is_format = label, tree, is_format

    def __reduce__(self) -> tuple[Any, ...]:
        """Only `search` is needed after compiling, and a tree is far larger than its source."""
        return (_format, (self.label,)) if self.is_format else (Pattern, (self.label, None))

    def search(self, text: str, budget: Budget) -> bool:
        budget.spend_once(self, COMPILE_STEPS + len(self.label))
        engine, _ = _engine(self)
        if isinstance(engine, LLMatcher):
            return matches(engine, text, budget)
        # Each step of backtracking can scan the rest of the text.
        budget.spend(20 + len(text) * 4)
        error = next(engine.iter_errors(text.encode(errors="replace").decode()), None)
        kinds = jsonschema_rs.ValidationErrorKind
        if error and not isinstance(error.kind, kinds.Pattern | kinds.Format):
            raise TooCostly
        return error is None


@cached(LRUCache(_CACHE_BYTES, lambda entry: entry[1]), lock=threading.Lock())
def _engine(pattern: Pattern) -> tuple[LLMatcher | jsonschema_rs.Validator, int]:
    """Returns what tests a string, and about how many bytes that takes at most."""
    label, definitions = pattern.label, Definitions()
    if tree := pattern.tree if pattern.is_format else _tree(label):
        rule = StringEncoder(definitions, Escapes.NONE).pattern(tree)
        return byte_matcher(*definitions.finish(rule), is_small=True), 100_000 + 500 * len(label)
    if pattern.is_format:
        return jsonschema_rs.validator_for({"format": label}, validate_formats=True), 100_000
    return _validator(label), (1 << 20) + 4 * len(label)


def read_pattern(source: str) -> Pattern:
    """Raises `ValueError` if it is malformed."""
    if not (tree := _tree(source)):
        _validator(source)
    return Pattern(source, tree)


def _tree(source: str) -> Group | None:
    if len(source) > _MAX_PATTERN:
        return None
    try:
        StringEncoder(Definitions(), Escapes.NONE).pattern(tree := parse(source))
    except Unsupported:
        return None
    return tree


def _validator(source: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for({"pattern": source}, pattern_options=_BACKTRACKING)


def read_format(name: str) -> Pattern | None:
    """Returns None for a format that JSON Schema does not define, which restricts nothing."""
    return _format(name) if name in _FORMATS or name in _CHECKED_FORMATS else None


@cache
def _format(name: str) -> Pattern:
    tree = parse(f"^({_FORMATS[name]})$") if name in _FORMATS else None
    return Pattern(name, tree, is_format=True)
