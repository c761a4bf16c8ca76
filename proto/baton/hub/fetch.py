"""Checks a model directory on this machine, and downloads what a hub model still lacks."""

import socket
from collections.abc import Callable
from pathlib import Path

from baton.errors import SetupError
from baton.hub.model_dir import check_folder
from baton.specs import HubSource, ModelSpec


def fetch_model(model: ModelSpec, on_progress: Callable[[int, int], None]) -> None:
    """During a download, calls `on_progress(bytes_done, total_bytes)` on the calling thread.

    A draft is a download of its own. It comes first, so that a fault in it is found early.
    """
    with_weights, draft = not model.random_weights, model.draft
    if draft and draft.architecture.kind != "mtp":
        _fetch(Path(draft.folder), draft.hub, on_progress, with_weights, with_tokenizer=False)
    _fetch(Path(model.folder), model.hub, on_progress, with_weights, with_tokenizer=True)


def _fetch(
    folder: Path,
    hub: HubSource | None,
    on_progress: Callable[[int, int], None],
    with_weights: bool,
    *,
    with_tokenizer: bool,
) -> None:
    try:
        check_folder(folder, with_weights=with_weights, with_tokenizer=with_tokenizer)
    except SetupError:
        if not hub:
            _check_present(folder)
            raise
    else:
        return
    # Imported late, because huggingface_hub would cost every worker start-up time and memory.
    from baton.hub.snapshot import complete_snapshot

    complete_snapshot(hub, folder, on_progress, with_weights=with_weights)
    check_folder(folder, with_weights=with_weights, with_tokenizer=with_tokenizer)


def _check_present(folder: Path) -> None:
    if not folder.is_dir():
        raise SetupError(
            f"{socket.gethostname()} has no folder {folder}. Copy or mount the model at that path "
            "on every node, or give a hub id as its `source`."
        ) from None
