"""Loads and validates the cluster file."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from baton.errors import SetupError
from cluster.config.convert import to_config
from cluster.config.document import Document
from cluster.config.draft import Draft
from cluster.config.errors import ConfigError
from cluster.config.paths import as_folder, expand, locate_database, locate_draft, read_template
from cluster.config.rules import check_rules
from cluster.config.sections import DEFAULT_GRPC_PORT, DEFAULT_MODEL, Config, Listen, Model

__all__ = [
    "DEFAULT_GRPC_PORT",
    "DEFAULT_MODEL",
    "Config",
    "Draft",
    "Listen",
    "Model",
]  # re-exported


def load_config(path: Path) -> Config:
    """Paths in the file are relative to the file."""
    document = Document(path)
    try:
        config = parse_config(document.content)
        for index, model in enumerate(config.models):
            if model.chat_template:  # read now, since other nodes may not have the file
                key_path = ("models", index, "chat_template")
                model.chat_template = read_template(model.chat_template, path.parent, key_path)
    except ConfigError as error:
        raise SetupError(f"{path}, line {document.line_of(error.key_path)}: {error}") from None
    for model in config.models:
        model.name = model.title
        if folder := as_folder(path.parent / expand(model.source)):
            model.source = str(folder)
        if draft := model.draft_settings:
            model.draft = replace(draft, source=locate_draft(draft.source, path.parent))
    if config.state_dir:
        config.state_dir = str(path.parent / expand(config.state_dir))
    if config.kv_disk_dir:
        config.kv_disk_dir = str(path.parent / expand(config.kv_disk_dir))
    if config.database:
        config.database = locate_database(config.database, path.parent)
    return config


def parse_config(raw: Any) -> Config:
    config = to_config(raw)
    check_rules(config)
    return config
