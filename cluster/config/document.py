"""Reads a YAML file, and finds the line of any key in it."""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import ReaderError

from baton.errors import SetupError
from cluster.config.errors import KeyPath

# For these errors the useful line is where the construct began, not where the parser gave up.
_UNCLOSED = re.compile("while scanning a (simple key|quoted scalar)|while parsing a flow (map|seq)")


class Document:
    def __init__(self, path: Path) -> None:
        try:
            data = path.read_bytes()
            loader = _Loader(data)
            self._root = loader.get_single_node()
            self.content = self._root and loader.construct_document(self._root)
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
        except ReaderError as error:
            line = data.count(b"\n", 0, error.position) + 1
            raise SetupError(f"{path}, line {line}: not UTF-8 text: {error.reason}.") from None
        except yaml.MarkedYAMLError as error:
            raise SetupError(f"{path}, {_describe(error)}") from None
        except RecursionError:
            raise SetupError(f"{path} is nested too deeply to be a cluster file.") from None

    def line_of(self, key_path: KeyPath) -> int:
        """For a missing key, returns the line of its closest ancestor."""
        node, line = self._root, self._root.start_mark.line if self._root else 0
        for step in key_path:
            if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                node = key = node.value[step]
            elif isinstance(node, yaml.MappingNode) and (pair := _find_entry(node, step)):
                key, node = pair
            else:
                break
            line = key.start_mark.line
        return line + 1


def _find_entry(node: yaml.MappingNode, key: object) -> tuple[yaml.Node, yaml.Node] | None:
    """Searches backwards, because merged keys come first and the mapping's own override them."""
    read = _Loader("").construct_object
    return next((pair for pair in reversed(node.value) if str(read(pair[0])) == key), None)


def _describe(error: yaml.MarkedYAMLError) -> str:
    """Gives PyYAML's message without the text that it quotes, which may be a secret."""
    mark = error.context_mark if _UNCLOSED.match(error.context or "") else error.problem_mark
    message = ", ".join(filter(None, [error.context, error.problem]))
    message = re.sub(r"(alias|anchor|tag|handle) ['\"].*", r"\1", message)
    return f"line {mark.line + 1 if mark else 1}: not valid YAML: {message}."


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuses a duplicate key. PyYAML would silently keep the last value."""
        node = super().compose_mapping_node(anchor)
        seen: dict[str, yaml.Node] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and seen.setdefault(key.value, key) is not key:
                first = seen[key.value].start_mark.line + 1
                problem = f"the key `{key.value}` was already given on line {first}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag == "tag:yaml.org,2002:int" and re.fullmatch(r"0\d{1,20}", str(node.value)):
            return int(node.value)  # PyYAML would read 010 as octal
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # such as the date 2026-13-01
            problem = "a value is not the number or date that it looks like. Put it in quotes"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
