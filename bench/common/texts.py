"""Real text for prompts, from the standard library of the Python that runs the benchmark."""

import json
import keyword
import random
import re
import sysconfig
from collections import Counter
from functools import cache
from pathlib import Path

_DEFINITION = re.compile(r"^(?:def|class) ", re.MULTILINE)
_NAME = re.compile(r"\b[a-z_]{4,}\b(?=[,.)\[(]| =)")
_MIN_FILE = 20_000  # characters
_GUIDE_CHARACTERS = 3000
_TOOLS = {
    "read_file": ("Read some lines of a file.", "path first_line last_line"),
    "write_file": ("Make a file, or replace all of it.", "path content"),
    "edit_file": ("Replace the one place in a file that holds some text.", "path old new"),
    "search": ("Find the lines that match a regular expression.", "pattern folder"),
    "list_files": ("List the files whose names match a pattern.", "folder pattern"),
    "run": ("Run a shell command, and give what it printed.", "command folder"),
}


@cache
def _modules() -> dict[str, str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = {path.name: path.read_text("utf-8", "replace") for path in paths}
    return {
        name: text
        for name, text in texts.items()
        if _DEFINITION.search(text, 0, max(len(text) - _MIN_FILE // 2, 0))
        and len(text) >= _MIN_FILE
    }


def excerpt(draw: random.Random, characters: int) -> tuple[str, str]:
    """Returns a file's name, and whole lines of it that start at a random definition."""
    name, text = draw.choice(list(_modules().items()))
    starts = [found.start() for found in _DEFINITION.finditer(text, 0, len(text) - characters)]
    start = draw.choice(starts or [0])
    return name, text[start : text.find("\n", start + characters) + 1 or None]


def edit_prompt(draw: random.Random, characters: int) -> str:
    """Asks for a rename, and starts the answer, without which a small model ignores the task."""
    name, code = excerpt(draw, characters)
    names = Counter(_NAME.findall(code))
    usable = (word for word, _ in names.most_common() if word != "self")
    old = next((word for word in usable if not keyword.iskeyword(word)), "self")
    beginning = re.sub(rf"\b{old}\b", f"new_{old}", code.partition("\n")[0])
    return (
        f"This is part of {name}:\n\n```python\n{code}```\n\n"
        f"This is the same code, with `{old}` renamed to `new_{old}`:\n\n```python\n{beginning}"
    )


def system_prompt(draw: random.Random) -> str:
    """A coding agent's prompt. It starts with a random number, so no earlier run has cached it.

    Tools are plain text rather than a `tools` field, so every server computes the same prompt.
    """

    def declared(name: str, description: str, fields: str) -> str:
        properties = {field: {"type": "string"} for field in fields.split()}
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        return json.dumps({"name": name, "description": description, "parameters": schema})

    tools = "\n".join(declared(name, *rest) for name, rest in _TOOLS.items())
    return (
        f"Workspace {draw.getrandbits(48)}. You maintain a Python library. Read the code that you "
        f"are shown, say what it does, and call a tool for the next step.\n\nTools:\n{tools}\n\n"
        f"Follow the style of this code:\n{excerpt(draw, _GUIDE_CHARACTERS)[1]}"
    )
