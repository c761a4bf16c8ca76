"""The files that a local cluster makes. A full disk keeps none of this from going ahead."""

import errno
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from baton.errors import SetupError
from cluster.config import Config
from cluster.hooks.logs import open_log, rotate
from cluster.output import display

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_SCRATCH_BYTES = 16 << 20  # ample for Ray to start
_MAX_PARENT_LENGTH = 12  # Ray's socket paths must fit in 107 bytes
_RAY_LOGS = ("raylet.*", "gcs_server.*", "dashboard_agent.err", "runtime_env_agent.*")
_RAY_ERROR = re.compile(r"^\[[^]]* [CE] \d+ \d+\]|\bERROR\b|^\w*Error: ")


def prepare_log(config: Config) -> Path:
    """Earlier runs' lines are kept. Raises if the state folder cannot be used."""
    path = config.state_folder / f"cluster-{config.listen.port}.log"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(open_log(path))
    except OSError as error:
        if error.errno not in _NO_ROOM or not path.parent.is_dir():
            message = f"Cannot write {path.parent}: {error.strerror}. Change --state-dir."
            raise SetupError(message) from None
    with suppress(OSError):
        rotate(path.resolve())
    return path


def write_log(path: Path | str, text: str) -> None:
    with suppress(OSError), os.fdopen(open_log(Path(path)), "w", errors="replace") as log:
        log.write(f"{time.strftime('%F %T')} {os.getpid()} baton serve: {text}\n")


def keep_ray_errors(scratch: Path, log: Path | str) -> None:
    """Copies the last errors of Ray's own processes, whose logs go with the scratch folder."""
    for pattern in _RAY_LOGS:
        for path in scratch.glob(f"session_latest/logs/{pattern}"):
            with suppress(OSError):
                lines = path.read_text(errors="replace").splitlines()
                for line in list(filter(_RAY_ERROR.search, lines))[-5:]:
                    write_log(log, f"{path.name}: {line}")


def make_scratch() -> Path:
    """Returns a new private folder, in memory if the temporary folders are full."""
    wanted = [os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP")]
    parents = [str(Path(path).absolute()) for path in wanted if path]
    parents = [path for path in parents if len(path) <= _MAX_PARENT_LENGTH] + ["/tmp", "/dev/shm"]
    for parent in parents:
        with suppress(OSError):
            if shutil.disk_usage(parent).free >= _SCRATCH_BYTES:
                return Path(tempfile.mkdtemp(prefix="baton-", dir=parent))
    raise SetupError(
        f"Ray needs {_SCRATCH_BYTES >> 20} MiB of writable space in one of {', '.join(parents)}."
    )


@contextmanager
def linked(link: Path, target: Path) -> Iterator[None]:
    link.unlink(missing_ok=True)
    try:
        link.symlink_to(target)
    except OSError as error:
        display.say(f"`baton deploy` will not find this cluster: {link}: {error.strerror}.")
    try:
        yield
    finally:
        link.unlink(missing_ok=True)
