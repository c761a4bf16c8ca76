"""Reads the small files of a model directory, and checks that the directory is complete."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from baton.models.families.quantization import MODELOPT_CONFIG

CONFIG = "config.json"
WEIGHT_INDEX = "model.safetensors.index.json"
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_USE_TEMPLATE = "additional_chat_templates/tool_use.jinja"
DEEPSEEK_ENCODING = "encoding/encoding_dsv32.py"  # read for its tool instructions, and never run
_TOKENIZERS = ("tokenizer.json", "tiktoken.model")
SMALL_FILES = (
    *_TOKENIZERS,
    "tokenizer_config.json",
    "special_tokens_map.json",
    CHAT_TEMPLATE,
    "chat_template.json",
    TOOL_USE_TEMPLATE,
    DEEPSEEK_ENCODING,
    MODELOPT_CONFIG,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    WEIGHT_INDEX,
    CONFIG,
)


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} should hold a JSON object.")
    return content


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZERS)


def check_config(folder: Path) -> None:
    if not (folder / CONFIG).is_file():
        raise SetupError(f"{folder} is not a model folder: it has no {CONFIG}.")


def check_folder(folder: Path, *, with_weights: bool, with_tokenizer: bool = True) -> None:
    try:
        check_config(folder)
        if with_tokenizer and not has_tokenizer(folder):
            raise SetupError(
                f"{folder} is not a model folder: it has no {' or '.join(_TOKENIZERS)}."
            )
        if with_weights:
            weight_files(folder)
    except OSError as error:
        raise SetupError(f"Cannot read {folder}: {error.strerror}.") from None


def weight_names(folder: Path) -> list[str]:
    index = read_json(folder / WEIGHT_INDEX, required=False)
    return sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]


def weight_files(folder: Path) -> list[Path]:
    names = weight_names(folder)
    for name in names:
        if not (folder / name).is_file():
            present = (path.name for path in folder.glob("*"))
            raise SetupError(f"{folder / name} is missing. {explain_formats(present)}")
    return [folder / name for name in names]


def explain_formats(present: Iterable[str]) -> str:
    pickled = min((name for name in present if name.startswith("pytorch_model")), default=None)
    instead = f", not as {pickled}. Convert it, or use a revision that has them" if pickled else ""
    return f"Baton reads weights as safetensors{instead}."
