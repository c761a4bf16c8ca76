"""Tool calls that are plain JSON with no marker, as in Llama 3.

Such a call is recognised by its head: the text before its arguments, which names a declared tool.
The grammar and the parser must agree on the whitespace in a head, so both take it from here.
"""

import re
from collections.abc import Iterable

import regex

from router.chat.schemas.emit.json_rules import SPACE
from router.chat.schemas.lark import literal
from router.chat.tool_formats import ToolFormat
from router.limits import MAX_TOOL_NAME

_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*"|\S')
_SPACED = {"{": rf"\{{{SPACE}", ":": f"{SPACE}:{SPACE}", ",": f"{SPACE},{SPACE}"}
_ANY_NAME = rf'(?P<name>(?:[^"\\]|\\.){{0,{4 * MAX_TOOL_NAME}}})'  # in bytes

LEADING_SPACE = r"[ \n]{0,4}"
CLOSING_BRACE = rf"/{SPACE}\}}/"


def head_lexemes(head: str) -> str:
    """Splits a head into JSON's usual lexemes, or the lexer would overrun a JSON answer's own."""
    found = _LEXEME.findall(head)
    return " ".join(f"/{_SPACED[each]}/" if each in _SPACED else literal(each) for each in found)


class CallHeadMatcher:
    """Finds a head at the start of a reply, and normalizes it for `ToolCallParser`."""

    def __init__(self, tool_format: ToolFormat, names: Iterable[str]) -> None:
        leads = [rest for trigger, rest in tool_format.openers if not trigger]
        self.lead = leads[0].encode()
        self._canonical = {
            tool_format.render_name(name).encode(): tool_format.head(leads[0], name).encode()
            for name in names
        }
        forms = "|".join(_pattern(tool_format.head(lead, "NAME")) for lead in leads)
        self._pattern = regex.compile(rf"{LEADING_SPACE}(?:{forms})\{{".encode())

    def may_match(self, text: bytes) -> bool:
        found = self._pattern.match(text, partial=True)
        return bool(found and found.partial)

    def normalize(self, text: bytes) -> bytes | None:
        """Returns None unless `text` begins with a whole head and its arguments' opening brace."""
        found = self._pattern.match(text)
        if not found or found["name"] not in self._canonical:
            return None
        return self._canonical[found["name"]] + text[found.end() - 1 :]


def _pattern(head: str) -> str:
    parts = (_SPACED.get(each) or re.escape(each) for each in _LEXEME.findall(head))
    return "".join(parts).replace("NAME", _ANY_NAME)
