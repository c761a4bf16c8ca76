"""One commit of a hub model, in the layout of the Hugging Face cache."""

import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

from huggingface_hub import HfApi, RepoFile, constants, hf_hub_url, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers, paginate

from baton.errors import SetupError
from baton.hub.download import Blob, download
from baton.hub.model_dir import CONFIG, SMALL_FILES, has_tokenizer, weight_names
from baton.specs import HubSource

OnProgress = Callable[[int, int], None]  # bytes done, and bytes in all

_CONNECTIONS = 8
_REPORT_SECONDS = 0.5
_ANSWER_SECONDS = 30
_DIGEST = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


def find_snapshot(repo: str, revision: str | None) -> Path:
    """A folder with the model's small files, named by its commit.

    The cache comes first, so that a model which was served once starts without a network.
    """
    cached = _cached(repo, revision)
    if cached and has_tokenizer(cached):
        return cached
    try:
        return _fetch_revision(repo, revision or "main")
    except SetupError:
        if cached:  # a config is enough for a plan
            return cached
        raise


def complete_snapshot(
    source: HubSource, folder: Path, on_progress: OnProgress, *, with_weights: bool
) -> None:
    with _explained(source.repo, source.commit):
        blobs = _list_blobs(source, folder)
        if CONFIG not in blobs:
            raise SetupError(f"it has no {CONFIG}.")
        small = [blobs[name] for name in SMALL_FILES if name in blobs]
        _fetch(small, folder, (lambda done, total: None) if with_weights else on_progress)
        if with_weights:
            names = weight_names(folder)
            if absent := [name for name in names if name not in blobs]:
                raise SetupError(f"it has no {absent[0]}. Baton reads weights as safetensors.")
            _fetch([blobs[name] for name in names], folder, on_progress)


def _cached(repo: str, revision: str | None) -> Path | None:
    with suppress(OSError, ValueError):
        found = snapshot_download(
            repo, revision=revision, allow_patterns=list(SMALL_FILES), local_files_only=True
        )
        return Path(found) if Path(found, CONFIG).is_file() else None
    return None


def _fetch_revision(repo: str, revision: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    home = cache / f"models--{repo.replace('/', '--')}"
    with _explained(repo, revision):
        commit = _checked(HfApi().model_info(repo, revision=revision, timeout=_ANSWER_SECONDS).sha)
    folder = home / "snapshots" / commit
    complete_snapshot(HubSource(repo, commit), folder, lambda done, total: None, with_weights=False)
    if revision != commit:
        with _explained(repo, revision):
            (home / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
            (home / "refs" / revision).write_text(commit)
    return folder


def _list_blobs(source: HubSource, folder: Path) -> dict[str, Blob]:
    home, blobs = folder.parents[1], {}
    tree = f"{constants.ENDPOINT}/api/models/{source.repo}/tree/{source.commit}"
    # `list_repo_tree` would wait for ever on a connection that has gone silent.
    for entry in paginate(tree, {}, build_hf_headers(), _ANSWER_SECONDS):
        if entry["type"] == "file" and "/" not in entry["path"]:
            file = RepoFile(**entry)
            digest = _checked(file.lfs.sha256 if file.lfs else file.blob_id)
            url = hf_hub_url(source.repo, file.path, revision=source.commit)
            lock = home.parent / ".locks" / home.name / f"{digest}.lock"
            blobs[file.path] = Blob(file.path, url, file.size, home / "blobs" / digest, lock)
    return blobs


def _checked(digest: str | None) -> str:
    """It will name a file."""
    if not (digest and _DIGEST.fullmatch(digest)):
        # The hub lists a gated model to anyone, with asterisks for its checksums.
        hint = "If it is gated, accept its terms on the hub and set HF_TOKEN"
        raise SetupError(f"the hub gave {digest!r} for a checksum. {hint}.")
    return digest


def _fetch(blobs: list[Blob], folder: Path, on_progress: OnProgress) -> None:
    missing = [blob for blob in blobs if not (folder / blob.name).is_file()]
    if not missing:
        return
    for path in (folder, missing[0].path.parent, missing[0].lock.parent):
        path.mkdir(parents=True, exist_ok=True)
    free, total = shutil.disk_usage(missing[0].path.parent).free, sum(blob.size for blob in blobs)

    def left() -> int:
        return sum(blob.size - blob.bytes_here for blob in missing)

    if (needed := left()) > free:
        raise SetupError(
            f"it needs {needed / 1e9:,.2f} GB more in {folder.parents[2]}, where {free / 1e9:,.2f} "
            "GB is free. Make room there, or point HF_HOME at a bigger disk."
        )
    _download_all(missing, lambda: on_progress(total - left(), total))
    for blob in missing:
        _link(folder / blob.name, blob)


def _download_all(blobs: list[Blob], report: Callable[[], None]) -> None:
    stop, pool = Event(), ThreadPoolExecutor(_CONNECTIONS)
    try:
        pending = {pool.submit(download, blob, stop) for blob in blobs}
        while pending:
            report()
            done, pending = wait(pending, _REPORT_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
        report()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)


def _link(link: Path, blob: Blob) -> None:
    """A link that is there already is another process's, or has just got its blob back."""
    with suppress(FileExistsError):
        link.symlink_to(Path("../../blobs", blob.path.name))


@contextmanager
def _explained(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except (SetupError, HTTPError, OSError, ValueError) as error:
        raise SetupError(f"Cannot get the model {repo}: {_reason(error, revision)}.") from None


def _reason(error: Exception, revision: str) -> str:
    detail = (str(error).strip().splitlines() or [repr(error)])[0].rstrip(".")
    match error:
        case SetupError():
            return detail
        case GatedRepoError():
            return "it is gated. Accept its terms on the hub and set HF_TOKEN"
        case RevisionNotFoundError():
            return f"it has no revision {revision}"
        case RepositoryNotFoundError():
            return "there is no such folder, and the hub has no such model (or it needs HF_TOKEN)"
        case OfflineModeIsEnabled():
            return "it is not a folder, not all in the cache, and HF_HUB_OFFLINE is set"
        case OSError(strerror=str(problem)):
            return f"cannot write {error.filename or 'to the cache'} ({problem})"
    return f"it is not a folder, not all in the cache, and the hub did not supply it ({detail})"
