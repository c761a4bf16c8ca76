"""Checks a model directory on this machine, and downloads what a hub model still lacks."""

import socket
from collections.abc import Callable
from pathlib import Path

from baton.errors import SetupError
from baton.hub.model_dir import check_folder
from baton.specs import ModelSpec


def fetch_model(model: ModelSpec, on_progress: Callable[[int, int], None]) -> None:
    """During a download, calls `on_progress(bytes_done, total_bytes)` on the calling thread."""
    folder, with_weights = Path(model.folder), not model.random_weights
    try:
        check_folder(folder, with_weights=with_weights)
    except SetupError:
        if not model.hub:
            _check_present(folder)
            raise
    else:
        return
    # Imported late, because huggingface_hub would cost every worker start-up time and memory.
    from baton.hub.snapshot import complete_snapshot

    complete_snapshot(model.hub, folder, on_progress, with_weights=with_weights)
    check_folder(folder, with_weights=with_weights)


def _check_present(folder: Path) -> None:
    if not folder.is_dir():
        raise SetupError(
            f"{socket.gethostname()} has no folder {folder}. Copy or mount the model at that path "
            "on every node, or give a hub id as its `source`."
        ) from None
