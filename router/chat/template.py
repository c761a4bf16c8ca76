"""Renders a model's Jinja chat template as transformers does, in a sandbox."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.errors import SetupError
from baton.folder import read_json
from router.errors import invalid

# Templates assume well-formed messages and tools, and fail in any of these ways on others.
_REFUSALS = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    RecursionError,
)


class RawJson(dict):
    """An object that `tojson` prints as it was written, so that a call echoes exactly."""

    text = ""

    @classmethod
    def of(cls, text: str) -> "RawJson | str":
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return text
        if not isinstance(value, dict):
            return text
        raw = cls(value)
        raw.text = text
        return raw


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "tokenizer_config.json", required=False)
        tokens = read_json(folder / "special_tokens_map.json", required=False) | config
        self._tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in tokens.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.source = source = _find_source(folder, config) or ""
        try:
            self._template = _environment().from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"The chat template in {folder} is broken: {error}.") from None

    def render(self, variables: dict[str, Any]) -> str:
        if self._template is None:
            raise invalid("messages", "this model has no chat template; use /v1/completions")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render(defaults | variables | self._tokens)
        except _REFUSALS as error:
            raise invalid("messages", f"the model's chat template refused them: {error}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _find_source(folder: Path, config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8-sig")
    processor = read_json(folder / "chat_template.json", required=False)
    source = processor.get("chat_template") or config.get("chat_template")
    if isinstance(source, list):
        return next((entry["template"] for entry in source if entry["name"] == "default"), None)
    return source


def _environment() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        if isinstance(value, RawJson):
            return value.text
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = to_json  # Jinja's own escapes HTML
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
