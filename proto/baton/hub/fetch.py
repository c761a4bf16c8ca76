"""Makes a model's folder complete on this machine, from the hub if that is where it came from."""

import socket
from collections.abc import Callable
from pathlib import Path

from baton.errors import SetupError
from baton.hub.model_dir import check_folder
from baton.specs import ModelSpec


def fetch_model(model: ModelSpec, on_progress: Callable[[int, int], None]) -> None:
    """`on_progress` gets the bytes done and in all, on this thread, while there is a download."""
    folder, with_weights = Path(model.folder), not model.random_weights
    try:
        check_folder(folder, with_weights=with_weights)
    except SetupError:
        if not model.hub:
            _check_present(folder)
            raise
    else:
        return
    # Imported late: the hub's client would cost every worker time and memory.
    from baton.hub.snapshot import complete_snapshot

    complete_snapshot(model.hub, folder, on_progress, with_weights=with_weights)
    check_folder(folder, with_weights=with_weights)


def _check_present(folder: Path) -> None:
    if not folder.is_dir():
        raise SetupError(
            f"{socket.gethostname()} has no folder {folder}. Copy or mount the model at that path "
            "on every node, or give a hub id as its `source`."
        ) from None
