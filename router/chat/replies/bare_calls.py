"""Calls that are plain JSON with no marker, as Llama 3's are.

Such a call is known by its head: the text before its arguments, which names a declared tool. The
grammar and the parser must agree on how a head may be spaced, so both take that from here.
"""

import re
from collections.abc import Iterable

import regex

from router.chat.schemas.json_rules import SPACE
from router.chat.schemas.lark import literal
from router.chat.tool_formats import ToolFormat
from router.limits import MAX_TOOL_NAME

_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*"|\S')
_SPACED = {"{": rf"\{{{SPACE}", ":": f"{SPACE}:{SPACE}", ",": f"{SPACE},{SPACE}"}
_ANY_NAME = rf'(?P<name>(?:[^"\\]|\\.){{0,{4 * MAX_TOOL_NAME}}})'  # in bytes

LEADING_SPACE = r"[ \n]{0,4}"
CLOSING_BRACE = rf"/{SPACE}\}}/"


def head_lexemes(head: str) -> str:
    """Cut as in any JSON, or the lexer would run past the lexemes of a formatted answer."""
    found = _LEXEME.findall(head)
    return " ".join(f"/{_SPACED[each]}/" if each in _SPACED else literal(each) for each in found)


class Heads:
    """Finds a head at the start of a reply, and respells it for the parser of calls."""

    def __init__(self, tool_format: ToolFormat, names: Iterable[str]) -> None:
        leads = [rest for trigger, rest in tool_format.openers if not trigger]
        self.lead = leads[0].encode()
        self._usual = {
            tool_format.spell_name(name).encode(): tool_format.head(leads[0], name).encode()
            for name in names
        }
        forms = "|".join(_pattern(tool_format.head(lead, "NAME")) for lead in leads)
        self._pattern = regex.compile(rf"{LEADING_SPACE}(?:{forms})\{{".encode())

    def may_begin(self, text: bytes) -> bool:
        found = self._pattern.match(text, partial=True)
        return bool(found and found.partial)

    def respelt(self, text: bytes) -> bytes | None:
        """None unless it begins with a whole head and the brace of its arguments."""
        found = self._pattern.match(text)
        if not found or found["name"] not in self._usual:
            return None
        return self._usual[found["name"]] + text[found.end() - 1 :]


def _pattern(head: str) -> str:
    parts = (_SPACED.get(each) or re.escape(each) for each in _LEXEME.findall(head))
    return "".join(parts).replace("NAME", _ANY_NAME)
