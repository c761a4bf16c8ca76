"""Reads a YAML file, and finds the line of any value in it."""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import ReaderError

from baton.errors import SetupError
from cluster.config.errors import Place

# By a phrase of PyYAML's complaint.
_FIXES = {
    r"character '\\t'": "there is a tab. YAML needs spaces",
    "character '`'": "there is a backtick. Remove the ``` around a pasted file, or use quotes",
    "character '[@%]'|scanning an (alias|anchor)": (
        "a value begins with a sign that YAML reserves. Put the value in quotes"
    ),
    "mapping values are not": (
        "a colon is out of place. Check the indentation and the colon of the line before, or put "
        "the value in quotes"
    ),
    "could not find expected ':'": "a key lacks its colon, or the space after it",
    "flow mapping": "a `{` is not closed, or a comma is missing between its entries",
    "flow sequence": "a `[` is not closed, or a comma is missing between its entries",
    "quoted scalar.*escape": "a backslash begins an escape here. Use single quotes",
    "quoted scalar": "a quote is not closed",
    "while parsing a block": "this does not line up with what is above. Check its indentation",
    "undefined alias": "an alias names no anchor. Define it with `&` before its first use",
    "single document": "a second document begins. Remove the `---`",
    "unhashable": "braces stand where a key should. Put the value in quotes",
    "for the tag": "tags are not read. Remove the `!`, or put the value in quotes",
}
# The mistake is where these begin, and not where the parser gave up.
_OPENINGS = re.compile("while scanning a (simple key|quoted scalar)|while parsing a flow (map|seq)")
# Pasted from a web page, it looks like a space, and YAML takes it for a letter.
_NO_BREAK_SPACE = re.compile(rb"^[ -]*(\w+:)?\xc2\xa0", re.MULTILINE)


class Document:
    def __init__(self, path: Path) -> None:
        try:
            data = path.read_bytes()
            _refuse_no_break_spaces(data, path)
            loader = _Loader(data)
            self._root = loader.get_single_node()
            self.content = self._root and loader.construct_document(self._root)
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
        except ReaderError as error:
            line = data.count(b"\n", 0, error.position) + 1
            problem = "a character cannot be read. Save the file as plain text in UTF-8"
            raise SetupError(f"{path}, line {line}: not valid YAML: {problem}.") from None
        except yaml.MarkedYAMLError as error:
            raise SetupError(
                f"{path}, line {_line(error)}: not valid YAML: {_fix(error)}."
            ) from None
        except RecursionError:
            raise SetupError(f"{path} is nested too deeply to be a cluster file.") from None

    def line_of(self, place: Place) -> int:
        """For a key that is missing, that of the nearest thing around it."""
        node, line = self._root, self._root.start_mark.line if self._root else 0
        for step in place:
            if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                node = named = node.value[step]
            elif isinstance(node, yaml.MappingNode) and (pair := _entry(node, step)):
                named, node = pair
            else:
                break
            line = named.start_mark.line
        return line + 1


def _refuse_no_break_spaces(data: bytes, path: Path) -> None:
    if found := _NO_BREAK_SPACE.search(data):
        line = data.count(b"\n", 0, found.start()) + 1
        raise SetupError(f"{path}, line {line}: there is a no-break space. Type a plain one.")


def _entry(node: yaml.MappingNode, step: object) -> tuple[yaml.Node, yaml.Node] | None:
    """Merged keys come first, and the last counts."""
    read = _Loader("").construct_object
    return next((pair for pair in reversed(node.value) if str(read(pair[0])) == step), None)


def _line(error: yaml.MarkedYAMLError) -> int:
    mark = error.context_mark if _OPENINGS.match(error.context or "") else error.problem_mark
    return mark.line + 1 if mark else 1


def _fix(error: yaml.MarkedYAMLError) -> str:
    said = f"{error.context} {error.problem}"
    fixes = (fix for phrase, fix in _FIXES.items() if re.search(phrase, said))
    return next(fixes, str(error.problem))


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a key that is given twice, where PyYAML would keep the last silently."""
        node = super().compose_mapping_node(anchor)
        seen: dict[str, yaml.Node] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and seen.setdefault(key.value, key) is not key:
                first = seen[key.value].start_mark.line + 1
                problem = f"the key `{key.value}` was already given on line {first}. Keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag == "tag:yaml.org,2002:int" and re.fullmatch(r"0\d{1,20}", str(node.value)):
            return int(node.value)  # PyYAML would read 010 as eight
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # such as the date 2026-13-01
            problem = "a value is not the number or date that it looks like. Put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
