"""Downloads one commit of a hub model into the Hugging Face cache, with `snapshot_download`.

Baton adds progress in bytes, a check of free disk, retries, and errors that say what to do.
"""

import glob
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants, errors, snapshot_download
from huggingface_hub.utils import WeakFileLock, set_client_factory, tqdm
from huggingface_hub.utils._http import default_client_factory

from baton.errors import SetupError
from baton.hub.model_dir import CONFIG, SMALL_FILES, explain_formats, weight_names
from baton.specs import HubSource

OnProgress = Callable[[int, int], None]  # bytes done, total bytes

_RETRY_SECONDS = (1, 2, 4, 8, 15, 30, 60)
_DOWNLOAD_ERRORS = (errors.HTTPError, OSError, RuntimeError)  # Xet raises the last
_REPORT_SECONDS = 0.5
_TIMEOUT_SECONDS = 30


def _client_with_timeouts() -> Any:
    """The library lists files with no time-out, so a silent connection would hang every rank."""

    def fill_in(request: Any) -> None:
        timeouts = request.extensions["timeout"]
        timeouts |= {phase: _TIMEOUT_SECONDS for phase in timeouts if timeouts[phase] is None}

    client = default_client_factory()
    client.event_hooks["request"].append(fill_in)
    return client


set_client_factory(_client_with_timeouts)


def find_snapshot(repo: str, revision: str | None, is_complete: Callable[[Path], bool]) -> Path:
    """Returns a directory that has the model's small files and is named by its commit.

    The cache is tried first, so that a model which was served once starts without a network.
    `is_complete` says whether a cached directory has the small files that such a model needs.
    """
    cached = _cached(repo, revision)
    if cached and is_complete(cached):
        return cached
    try:
        return _fetch_revision(repo, revision or "main")
    except SetupError:
        if cached:  # the config alone is enough for `baton check`
            return cached
        raise


def complete_snapshot(
    source: HubSource, folder: Path, on_progress: OnProgress, *, with_weights: bool
) -> None:
    with _explained(source.repo, source.commit):
        files = _list_files(source)
        if CONFIG not in files:
            raise SetupError(f"it has no {CONFIG}.")
        # The config comes last, so a directory that has it has the other small files too.
        small = [files[name] for name in SMALL_FILES if name in files and name != CONFIG]
        for batch in (small, [*small, files[CONFIG]]):
            _Download(source, folder, batch).run(_ignore if with_weights else on_progress)
        if with_weights:
            names = weight_names(folder)
            if absent := [name for name in names if name not in files]:
                raise SetupError(f"it has no {absent[0]}. {explain_formats(files)}")
            _Download(source, folder, [files[name] for name in names]).run(on_progress)


class _Download:
    """One process on a node downloads, under a lock. All report progress, from the file sizes."""

    def __init__(self, source: HubSource, folder: Path, files: list[RepoFile]) -> None:
        self._source, self._folder, self._files = source, folder, files
        repo_dir, self._cache = folder.parents[1], folder.parents[2]
        self._blobs, self._locks = repo_dir / "blobs", self._cache / ".locks" / repo_dir.name
        self._result: Future[None] = Future()
        self._stop = Event()

    def run(self, on_progress: OnProgress) -> None:
        if not self._missing():
            return
        for path in (self._blobs, self._locks):
            path.mkdir(parents=True, exist_ok=True)
        total = sum(file.size for file in self._files)
        Thread(target=self._run_locked, name="baton-download", daemon=True).start()
        try:
            while not self._result.done():
                wait([self._result], _REPORT_SECONDS)
                on_progress(total - self._bytes_left(), total)
        except BaseException:
            # After Ctrl-C, Python would not exit until the library's threads finish their files.
            from huggingface_hub.utils._xet import abort_xet_session

            self._stop.set()
            abort_xet_session()
            raise
        self._result.result()
        on_progress(total, total)

    def _run_locked(self) -> None:
        try:
            with WeakFileLock(self._locks / f"{self._source.commit}.lock"):
                self._download_with_retries()
            self._result.set_result(None)
        except Exception as error:
            self._result.set_exception(error)

    def _download_with_retries(self) -> None:
        """The library resumes a broken connection, but gives up at the first server error."""
        pauses = iter(_RETRY_SECONDS)
        while (missing := self._missing()) and not self._stop.is_set():
            self._remove_abandoned_files()
            self._check_free_disk()
            try:
                self._download()
            except _DOWNLOAD_ERRORS as error:
                if self._missing() != missing:  # hours of downloading may see many brief outages
                    pauses = iter(_RETRY_SECONDS)
                if _is_lasting(error) or (pause := next(pauses, None)) is None:
                    raise
                self._stop.wait(pause)

    def _download(self) -> None:
        stop = self._stop

        class StoppableBar(tqdm):
            def __init__(self, *args: object, **options: object) -> None:
                super().__init__(*args, **options | {"disable": True})

            def update(self, n: float | None = 1) -> None:
                if stop.is_set():
                    raise SetupError("the download was stopped.")

        snapshot_download(
            self._source.repo,
            revision=self._source.commit,
            cache_dir=self._cache,
            allow_patterns=[glob.escape(file.path) for file in self._files],
            tqdm_class=StoppableBar,
        )
        if missing := self._missing():  # without the hub, the library may return a partial snapshot
            raise errors.LocalEntryNotFoundError(f"{missing[0].path} did not arrive")

    def _remove_abandoned_files(self) -> None:
        """A killed download leaves partial files. A live download holds its files' locks."""
        for path in (*self._blobs.glob("*.incomplete"), *self._blobs.glob("*.part")):
            lock = self._locks / f"{_blob_id(path)}.lock"
            with suppress(TimeoutError), WeakFileLock(lock, timeout=0.1):
                path.unlink(missing_ok=True)

    def _check_free_disk(self) -> None:
        needed, free = self._bytes_left(), shutil.disk_usage(self._blobs).free
        if needed > free:
            raise SetupError(
                f"it needs {needed / 1e9:,.2f} GB more in {self._cache}, where {free / 1e9:,.2f} "
                "GB is free. Make room there, or point HF_HOME at a bigger disk."
            )

    def _missing(self) -> list[RepoFile]:
        return [file for file in self._files if not (self._folder / file.path).is_file()]

    def _bytes_left(self) -> int:
        written: dict[str, int] = {}
        for path in self._blobs.iterdir():
            with suppress(FileNotFoundError):  # a partial file is renamed when it is complete
                written[_blob_id(path)] = path.stat().st_size
        return sum(
            max(0, file.size - written.get(file.lfs.sha256 if file.lfs else file.blob_id, 0))
            for file in self._missing()
        )


def _blob_id(path: Path) -> str:
    """The cache names a file by its hash, and adds suffixes while the file is partial."""
    return path.name.partition(".")[0]


def _ignore(done: int, total: int) -> None:
    pass


def _is_lasting(error: Exception) -> bool:
    """Whether the hub has refused, or the cache cannot be written."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code < 500 and error.response.status_code not in (408, 429)
    return isinstance(error, OSError) and error.errno is not None


def _cached(repo: str, revision: str | None) -> Path | None:
    with suppress(OSError, ValueError):
        found = snapshot_download(
            repo, revision=revision, allow_patterns=list(SMALL_FILES), local_files_only=True
        )
        return Path(found) if Path(found, CONFIG).is_file() else None
    return None


def _fetch_revision(repo: str, revision: str) -> Path:
    cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    repo_dir = cache / f"models--{repo.replace('/', '--')}"
    with _explained(repo, revision):
        commit = HfApi().model_info(repo, revision=revision).sha or ""
        if not re.fullmatch("[0-9a-f]{40}", commit):  # it will name a directory
            raise SetupError(f"the hub gave {commit!r} for a commit.")
        folder = repo_dir / "snapshots" / commit
    complete_snapshot(HubSource(repo, commit), folder, _ignore, with_weights=False)
    if revision != commit:
        with _explained(repo, revision):
            (repo_dir / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
            (repo_dir / "refs" / revision).write_text(commit)
    return folder


def _list_files(source: HubSource) -> dict[str, RepoFile]:
    entries = HfApi().list_repo_tree(source.repo, revision=source.commit, recursive=True)
    return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


@contextmanager
def _explained(repo: str, revision: str) -> Iterator[None]:
    try:
        yield
    except (SetupError, ValueError, *_DOWNLOAD_ERRORS) as error:
        raise SetupError(f"Cannot get the model {repo}: {_reason(error, revision)}.") from None


def _reason(error: BaseException, revision: str) -> str:
    detail = (str(error).strip().splitlines() or [repr(error)])[0].rstrip(".")
    match error:
        case SetupError():
            return detail
        case errors.LocalEntryNotFoundError(__cause__=Exception() as cause):
            return _reason(cause, revision)
        case errors.GatedRepoError():
            return "it is gated. Accept its terms on the hub and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"it has no revision {revision}"
        case errors.RepositoryNotFoundError():
            return "there is no such folder, and the hub has no such model (or it needs HF_TOKEN)"
        case errors.OfflineModeIsEnabled():
            return "it is not a folder, not all in the cache, and HF_HUB_OFFLINE is set"
        case OSError(strerror=str(problem)):
            return f"cannot write {error.filename or 'to the cache'} ({problem})"
    return f"it is not a folder, not all in the cache, and the hub did not supply it ({detail})"
