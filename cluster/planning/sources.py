"""Finds the config of a model or a draft model, on disk or on the hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from baton.errors import SetupError
from baton.hub.model_dir import CONFIG, check_config, has_tokenizer, read_json
from baton.hub.snapshot import find_snapshot
from baton.models.families.common import Config
from baton.models.families.quantization import MODELOPT_CONFIG, with_modelopt
from baton.specs import HubSource
from cluster.config.paths import as_folder, expand

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")


def find_config(
    source: str,
    revision: str | None,
    *,
    with_weights: bool,
    is_complete: Callable[[Path], bool] = has_tokenizer,
) -> tuple[Path, HubSource | None]:
    """Without weights, a config is enough, and `source` may be the path of that file."""
    path = expand(source)
    if not with_weights and os.path.isfile(path):  # noqa: PTH113, since this never raises
        return path, None
    if folder := as_folder(path):
        check_config(folder)
        return folder / CONFIG, None
    if not _HUB_ID.fullmatch(source):
        raise SetupError(f"The model {source} is neither a folder nor a hub id.")
    folder = find_snapshot(source, revision, is_complete)
    return folder / CONFIG, HubSource(source, folder.name)


def read_config(path: Path) -> Config:
    return with_modelopt(
        read_json(path), read_json(path.with_name(MODELOPT_CONFIG), required=False)
    )
