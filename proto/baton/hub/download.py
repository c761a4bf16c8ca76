"""Downloads one file into the Hugging Face cache's blobs, going on from what is there.

The hub's own client writes to a file with a random name, so it starts over after a kill.
"""

import errno
import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from huggingface_hub import constants, get_session
from huggingface_hub.errors import HfHubHTTPError, HTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from baton.errors import SetupError

_PAUSES = (0.1, 0.5, 1, 2, 4, 8, 15, 30, 60)  # seconds, between tries that bring nothing
_LOCK_POLL_SECONDS = 0.1
_SHA256_DIGITS = 64


class _Stopped(Exception):
    pass


@dataclass(frozen=True)
class Blob:
    """Its file is named by its digest: SHA-256 for a big one, and git's for the others."""

    name: str
    url: str
    size: int
    path: Path
    lock: Path

    @property
    def part(self) -> Path:
        return self.path.with_suffix(".part")

    @property
    def bytes_here(self) -> int:
        """Whichever process has written them."""
        for path in (self.part, self.path):  # in this order, since one becomes the other
            with suppress(FileNotFoundError):
                return min(path.stat().st_size, self.size)
        return 0


def download(blob: Blob, stop: Event) -> None:
    """Raises soon after `stop` is set."""
    with _locked(blob.lock, stop):
        if blob.path.exists():
            return
        for _ in range(2):  # the damage may be in what an earlier run left
            _fill(blob, stop)
            if _digest(blob) == blob.path.name:
                blob.part.replace(blob.path)
                return
            blob.part.unlink()
    raise SetupError(f"{blob.name} came twice with a wrong checksum. Check any mirror or proxy.")


def _fill(blob: Blob, stop: Event) -> None:
    blob.part.touch()
    failures = 0
    while (had := blob.bytes_here) < blob.size:
        try:
            _continue(blob, had, stop)
            error: Exception = SetupError(f"{blob.name} ends after {had} of {blob.size} bytes.")
        except HTTPError as broken:
            error = broken
        failures = 0 if blob.bytes_here > had else failures + 1
        if _is_refusal(error) or failures == len(_PAUSES):
            raise error
        if blob.bytes_here < blob.size and stop.wait(_PAUSES[failures]):
            raise _Stopped


def _is_refusal(error: Exception) -> bool:
    if not isinstance(error, HfHubHTTPError):
        return False
    return error.response.status_code < 500 and error.response.status_code not in (408, 429)


def _continue(blob: Blob, start: int, stop: Event) -> None:
    """Asks the hub anew each time, because the address that it redirects to expires."""
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    headers |= {"Range": f"bytes={start}-"} if start else {}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with (
        get_session().stream("GET", blob.url, headers=headers, timeout=timeout) as response,
        blob.part.open("r+b") as file,
    ):
        hf_raise_for_status(response)
        file.seek(start if response.status_code == 206 else 0)
        for chunk in response.iter_bytes():
            if stop.is_set():
                raise _Stopped
            file.write(chunk)
            file.flush()


def _digest(blob: Blob) -> str:
    is_big = len(blob.path.name) == _SHA256_DIGITS
    digest = hashlib.sha256() if is_big else hashlib.sha1(b"blob %d\0" % blob.size)
    with blob.part.open("rb") as file:
        os.fsync(file.fileno())  # or a power cut could leave a short file under its final name
        return hashlib.file_digest(file, lambda: digest).hexdigest()


@contextmanager
def _locked(path: Path, stop: Event) -> Iterator[None]:
    """The lock that the hub's client takes too. It ends with its process."""
    with path.open("a") as file:
        while not _try_lock(file.fileno(), path):
            if stop.wait(_LOCK_POLL_SECONDS):
                raise _Stopped
        yield


def _try_lock(descriptor: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise SetupError(
            f"the file system of {path.parent} has no locks. Mount it with them (on Lustre, "
            "`-o flock`), or point HF_HOME at a local disk."
        ) from None
    return True
