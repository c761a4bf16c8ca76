"""Renders a model's Jinja chat template as transformers does, in a sandbox."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from baton.errors import SetupError
from baton.hub.model_dir import TOOL_USE_TEMPLATE, read_json
from router.errors import invalid
from router.thread_pool.checkpoints import checkpoint

# Templates assume well-formed messages and tools, and raise any of these errors on bad ones.
_RENDER_ERRORS = (
    jinja2.TemplateError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)


class ChatTemplate:
    """A model's `default` template, and the one named `tool_use` if it has that too."""

    def __init__(self, folder: Path, replacement: str | None = None) -> None:
        config = read_json(folder / "tokenizer_config.json", required=False)
        tokens = read_json(folder / "special_tokens_map.json", required=False) | config
        self.tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in tokens.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        named = {"default": replacement} if replacement else _find_sources(folder, config)
        sources = {name: named[name] for name in ("default", "tool_use") if named.get(name)}
        self.source, self.default_source = "".join(sources.values()), sources.get("default")
        try:
            self._templates = {name: _environment().from_string(s) for name, s in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            origin = "`chat_template`" if replacement else f"The chat template in {folder}"
            raise SetupError(f"{origin} is broken at line {error.lineno}: {error}.") from None

    def render(self, variables: dict[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        template = self._templates.get("default")
        # Even with no tools left to call, the default template would drop past calls.
        has_calls = any("tool_calls" in message for message in variables["messages"])
        if "tool_use" in self._templates and (variables.get("tools") or has_calls or not template):
            template = self._templates["tool_use"]
            variables = variables | {"tools": variables.get("tools") or []}
        if template is None:
            raise invalid("messages", "this model has no chat template; use /v1/completions")
        try:
            return template.render(defaults | variables | self.tokens)
        except _RENDER_ERRORS as error:
            raise invalid("messages", f"the model's chat template refused them: {error}") from None


class _Sandbox(SandboxedEnvironment):
    """Any loop over messages or tools looks something up, so the checkpoints are there."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        checkpoint()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        checkpoint()
        return super().getitem(obj, argument)


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks replies for training and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _find_sources(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The templates by name. As in transformers, template files override the JSON configs."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_USE_TEMPLATE}
    if found := {name: p.read_text("utf-8-sig") for name, p in files.items() if p.exists()}:
        return found
    processor = read_json(folder / "chat_template.json", required=False)
    source = processor.get("chat_template") or config.get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}
    return source if isinstance(source, dict) else {"default": source}


def _environment() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    # Some of Kimi K2's templates append to lists, so callers pass copies of their values.
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = to_json  # Jinja's built-in filter escapes HTML
    environment.filters["from_json"] = json.loads  # DeepSeek's templates use this filter
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
