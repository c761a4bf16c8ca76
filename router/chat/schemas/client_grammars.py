"""Turns a client's Lark or GBNF grammar into a nested rule that cannot produce special tokens."""

import json
import re
from collections import defaultdict

from llguidance.gbnf_to_lark import gbnf_to_lark

from router.chat.schemas.lark import MAX_DEPTH, depth

_MAX_RULES = 1000
_MAX_REFERENCES = 100  # in `%json`, whose compiler follows them by native recursion

_GBNF_RULE = re.compile(r"^[ \t]*+[\w-]++[ \t]*+::=", re.MULTILINE)
_GBNF_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
_GBNF_WORD = re.compile(r'"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|#.*|[\w-]+|\s+\|?|.')
# This must tokenize a grammar exactly as llguidance does, or a check could be bypassed.
_LARK_WORD = re.compile(
    r'(?P<skipped>(?:#|//)[^\n]*+|[ \t\r]++)|"(?:\\.|[^"\\\n])*+"i?|/(?:\\.|[^/\\])++/[imslux]*+'
    r"|%[a-z]++|(?P<name>[A-Za-z_][\w-]*+)|[0-9]++|[^\"/]",
    re.ASCII,
)
_REFUSED = {
    "<": "name a control token",
    "@": "refer to another grammar",
    "~": "use `~` for negation, which would match control tokens too",
    # These options would stop the worker from rolling back rejected draft tokens.
    **{name: f"set `{name}`" for name in ("max_tokens", "stop", "temperature")},
}


def nested_grammar(source: str) -> str:
    """Raises `ValueError` with the reason if the grammar is malformed or not allowed."""
    return f"%lark {{\n{_checked(_from_gbnf(source) if _GBNF_RULE.search(source) else source)}\n}}"


def _from_gbnf(source: str) -> str:
    if len(_GBNF_RULE.findall(source)) > _MAX_RULES:
        raise ValueError(f"it has over {_MAX_RULES:,} rules")
    # Every rule is renamed and a new root is added. A grammar without recursion then becomes a
    # single lexeme, so the greedy lexer cannot overrun the end of one of its parts.
    names: dict[str, str] = {}

    def rewritten(found: re.Match[str]) -> str:
        word = found[0]
        if word[0] in '"[':
            return _GBNF_ESCAPE.sub(_unescaped, word)
        if word[0].isalpha() or word[0] == "_":
            return names.setdefault(word, f"r{len(names)}-{re.sub('[^a-z0-9]', '-', word.lower())}")
        return "" if word[0] == "#" else " |" if word[0].isspace() and "|" in word else word

    text = _GBNF_WORD.sub(rewritten, source)
    if "root" not in names:
        raise ValueError("it has no rule named `root`")
    try:
        return gbnf_to_lark(f"root ::= {names['root']}\n{text}\n")
    except Exception as error:  # the converter raises plain `Exception`
        raise ValueError(f"it is not valid GBNF: {str(error)[:200]}") from error


def _unescaped(found: re.Match[str]) -> str:
    """The converter drops the leading zeros of `\\u00e9`, and so makes it invalid."""
    if not (digits := found[1] or found[2]):
        return found[0]
    return f"\\x{code:02x}" if (code := int(digits, 16)) < 0x80 else chr(code)


def _checked(source: str) -> str:
    words = _tokenize(source)
    uses: dict[str, list[tuple[str, int]]] = defaultdict(list)
    rule, groups, braces = "", 0, 0
    for before, word, after in zip(["\n", *words], words, [*words[1:], "\n"], strict=False):
        is_range = word == "~" and after.isdecimal()
        if word in _REFUSED and not is_range and (after == "=" or not word[0].isalpha()):
            raise ValueError(f"a grammar may not {_REFUSED[word]}")
        groups += (word in "([") - (word in ")]")
        braces += (word == "{") - (word == "}")
        if braces < 0:
            raise ValueError("it has a `}` that closes nothing")
        if word[0].isalpha() or word[0] == "_":
            if before in "\n?!" and after in (":", "[", "."):
                rule = word
            else:
                uses[rule].append((word, 1 + max(groups, 0)))
    if braces or "%lark" in words:
        raise ValueError("it has a `{` that is not closed" if braces else "it may not use `%lark`")
    starts = (
        ["start", *(name for name in uses if name.isupper())] if "%ignore" in words else ["start"]
    )
    if len(uses) > _MAX_RULES or any(depth(uses, name) > MAX_DEPTH for name in starts):
        raise ValueError(f"it has over {_MAX_RULES:,} rules, or they are nested too deeply")
    return source


def _tokenize(source: str) -> list[str]:
    words, at = [], 0
    while at < len(source):
        if not (found := _LARK_WORD.match(source, at)):
            raise ValueError("it has a string or a regular expression that is not closed")
        at = found.end()
        if found[0] in ("%json", "%regex", "%llguidance"):
            at = _after_json(source, at, found[0])
        if not found["skipped"]:
            words.append(found[0])
    return words


def _after_json(source: str, at: int, directive: str) -> int:
    try:
        value, end = json.JSONDecoder().raw_decode(source, source.index("{", at))
        text = json.dumps(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"`{directive}` must be followed by JSON") from error
    if directive == "%llguidance" and value not in ({}, {"ignore_once": True}):
        raise ValueError("a grammar may not set options, which would apply to the whole reply")
    if text.count('"$ref"') > _MAX_REFERENCES:
        raise ValueError(f"a schema in it has over {_MAX_REFERENCES} `$ref`s")
    return end
