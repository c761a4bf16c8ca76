"""Reads the inputs of `baton chat`: files, standard input and the choice of a model."""

import base64
import json
import select
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from baton.errors import SetupError
from baton.names import find_model
from cluster.client import Client, account_path
from cluster.output.printing import note

_IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


@dataclass
class ServedModel:
    """A model of the catalog. Its `price` is for input, cached input and output, or is empty."""

    name: str
    price: list[float]


def served_model(client: Client, name: str | None) -> ServedModel:
    try:
        account = client.call("/account")["account"]
        catalog = client.call(f"{account_path(account)}/models/search?per_page=1000")["result"]
    except (LookupError, TypeError):
        raise SetupError("The server is not a Baton cluster.") from None
    by_name = {each: entry for entry in catalog for each in (entry["name"], *entry["aliases"])}
    found = catalog if name is None else list(filter(None, [find_model(name, by_name)]))
    if len(found) != 1:
        problem = "Choose a model with --model" if name is None else f"There is no model {name!r}"
        raise SetupError(f"{problem}. This cluster has {', '.join(e['name'] for e in catalog)}.")
    properties = {entry["property_id"]: entry["value"] for entry in found[0]["properties"]}
    rates = {entry["unit"]: entry["price"] for entry in properties.get("price", [])}
    units = (f"per M {kind} tokens" for kind in ("input", "cached input", "output"))
    return ServedModel(found[0]["name"], [rates[unit] for unit in units] if rates else [])


def read_tools(file: Path) -> list[Any]:
    """The file holds a list of tools, or a single tool."""
    tools = _read_json(file)
    return tools if isinstance(tools, list) else [tools]


def read_format(file: Path) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": _read_json(file)}


def read_image(file: Path) -> dict[str, Any]:
    data = base64.b64encode(_read(file)).decode()
    try:
        with Image.open(file, formats=_IMAGE_FORMATS) as picture:
            kind = picture.get_format_mimetype()
    except Image.DecompressionBombError:
        raise SetupError(f"{file} has too many pixels.") from None
    except OSError:
        raise SetupError(f"{file} is not a PNG, JPEG, WebP or GIF image.") from None
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}


def read_pipe() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with suppress(OSError):
        if not select.select([sys.stdin], [], [], 2)[0]:
            note("Waiting for standard input. If it has nothing to add, give </dev/null.")
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise SetupError("Standard input is not UTF-8 text. For a picture, use --image.") from None


def _read_json(file: Path) -> Any:
    try:
        value = json.loads(_read(file))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{file} is not valid JSON: {error}.") from None
    if not isinstance(value, dict | list):
        raise SetupError(f"{file} should hold a JSON object or list.")
    return value


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {file}: {error.strerror}.") from None
