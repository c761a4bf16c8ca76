"""Reads the small files of a model folder."""

import json
from pathlib import Path
from typing import Any

from baton.errors import SetupError

WEIGHT_INDEX = "model.safetensors.index.json"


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


def weight_files(folder: Path) -> list[Path]:
    index = read_json(folder / WEIGHT_INDEX, required=False)
    names = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    for name in names:
        if not (folder / name).is_file():
            raise SetupError(f"{folder / name} is missing. Baton reads weights as safetensors.")
    return [folder / name for name in names]
