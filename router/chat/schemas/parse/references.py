"""Resolves `$ref` within the schema itself. Nothing is ever fetched."""

from collections import Counter
from typing import Any
from urllib.parse import unquote, urljoin

from router.chat.schemas.lark import digest

_ROOT = "https://schema.invalid/root"  # relative ids need a base that urljoin knows
_DATA = ("const", "enum", "default", "examples")
_MAX_PATH = 500  # every part has its own copy of its path
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


class RefResolver:
    def __init__(self, root: Any, path: str, old_draft: int | None) -> None:
        self._id = "id" if old_draft and old_draft < 6 else "$id"
        self._is_old = bool(old_draft)
        self._dynamic_anchors: Counter[str] = Counter()
        self._targets: dict[str, Any] = {_ROOT: root}
        self._found: dict[int, tuple[str, str]] = {}  # each object's base URI and path
        self.parts = 0
        self._visit(root, _ROOT, path, True)

    def path(self, part: dict[str, Any]) -> str:
        return self._found[id(part)][1]

    def is_ambiguous(self, reference: str) -> bool:
        """Whether a dynamic reference's target depends on the path by which it is reached."""
        return self._dynamic_anchors[reference.partition("#")[2]] > 1

    def resolve(self, holder: dict[str, Any], reference: str) -> Any:
        """Raises `ValueError` if the schema has no such part."""
        uri, _, fragment = reference.partition("#")
        uri, fragment = urljoin(self._found[id(holder)][0], uri), unquote(fragment)
        try:
            if fragment and not fragment.startswith("/"):
                return self._targets[f"{uri}#{fragment}"]
            target = self._targets[uri]
            for step in fragment.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError) as error:
            raise ValueError from error
        return target

    def _visit(self, value: Any, base: str, path: str, is_schema: bool | None) -> None:
        """`is_schema` is False for a map of schemas, and None within data."""
        if isinstance(value, list):
            for index, item in enumerate(value):
                if isinstance(item, dict | list):
                    self._visit(item, base, f"{path}[{index}]", is_schema)
            return
        if not isinstance(value, dict):
            return
        if is_schema and not (self._is_old and "$ref" in value):
            base = self._register(value, base)
        self.parts += 1
        if len(path) > _MAX_PATH:
            path = f"{path[: _MAX_PATH // 2]}...{digest(path)}"
        self._found.setdefault(id(value), (base, path))
        for key, item in value.items():
            if isinstance(item, dict | list):
                is_data = is_schema is None or (is_schema and key in _DATA)
                inner = None if is_data else not (is_schema and key in _MAPS)
                self._visit(item, base, f"{path}.{key[:100]}", inner)

    def _register(self, schema: dict[str, Any], base: str) -> str:
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        if schema.get("$dynamicAnchor") or schema.get("$recursiveAnchor"):
            self._dynamic_anchors[str(schema.get("$dynamicAnchor", ""))] += 1
        if isinstance(name := schema.get(self._id), str) and len(name) < 2000:
            uri, _, fragment = name.partition("#")
            try:
                base = urljoin(base, uri)
            except ValueError:
                return base
            self._targets.setdefault(base, schema)
            anchors.append(fragment)
        for anchor in anchors:
            if anchor and isinstance(anchor, str):
                self._targets.setdefault(f"{base}#{anchor}", schema)
        return base
