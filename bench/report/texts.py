"""Real text for prompts, from the standard library of the Python that runs the benchmark."""

import keyword
import random
import re
import sysconfig
from collections import Counter
from functools import cache
from pathlib import Path

_DEFINITION = re.compile(r"^(?:def|class) ", re.MULTILINE)
_NAME = re.compile(r"\b[a-z_]{4,}\b(?=[,.)\[(]| =)")
_LEAST_FILE = 20_000  # characters


@cache
def _modules() -> dict[str, str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = {path.name: path.read_text("utf-8", "replace") for path in paths}
    return {
        name: text
        for name, text in texts.items()
        if _DEFINITION.search(text, 0, max(len(text) - _LEAST_FILE // 2, 0))
        and len(text) >= _LEAST_FILE
    }


def excerpt(draw: random.Random, characters: int) -> tuple[str, str]:
    """A file's name, and whole lines of it from some definition on."""
    name, text = draw.choice(list(_modules().items()))
    starts = [found.start() for found in _DEFINITION.finditer(text, 0, len(text) - characters)]
    start = draw.choice(starts or [0])
    return name, text[start : text.find("\n", start + characters) + 1 or None]


def edit_prompt(draw: random.Random, characters: int) -> str:
    """Asks for a rename, and begins the answer, which a small model needs to take up the task."""
    name, code = excerpt(draw, characters)
    names = Counter(_NAME.findall(code))
    usable = (word for word, _ in names.most_common() if word != "self")
    old = next((word for word in usable if not keyword.iskeyword(word)), "self")
    beginning = re.sub(rf"\b{old}\b", f"new_{old}", code.partition("\n")[0])
    return (
        f"This is part of {name}:\n\n```python\n{code}```\n\n"
        f"This is the same code, with `{old}` renamed to `new_{old}`:\n\n```python\n{beginning}"
    )
