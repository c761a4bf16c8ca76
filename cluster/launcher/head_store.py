"""What the head keeps on disk, so that it can take its cluster back after a crash or a reboot.

Ray's control store is in RocksDB, which Ray has built in. A new cluster starts with an empty one.
"""

import errno
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import yaml
from msgspec import DecodeError, Struct, json

from baton.errors import SetupError
from cluster.launcher.attach import ray_folder

logger = logging.getLogger(__name__)

_MEMORY = "/dev/shm"
_PATH_VARIABLE = "RAY_gcs_storage_path"
_NEEDED_BYTES = 256 << 20  # RocksDB reserves room for its write-ahead logs


class Start(Struct):
    """How `baton node` first ran `ray start --head`."""

    command: list[str]
    environment: dict[str, str]
    directory: str


class HeadStore:
    def __init__(self, folder: Path) -> None:
        self.folder, self._start = folder, folder / "start.json"
        self._store = folder / "store"
        self.variables = {"RAY_gcs_storage": "rocksdb", _PATH_VARIABLE: str(self._store)}

    def reset(self, start: Start) -> None:
        """Raises `OSError` if the disk cannot take a store."""
        if self.processes():
            raise SetupError("A head is running on this machine. `ray stop` ends its cluster.")
        self.forget()
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # it has the cluster's secrets
        if shutil.disk_usage(self.folder).free < _NEEDED_BYTES:
            raise OSError(errno.ENOSPC, f"Less than {_NEEDED_BYTES >> 20} MiB is free")
        self._start.write_bytes(json.encode(start))

    def load(self) -> Start:
        if self._store.is_symlink() and not self._store.exists():
            raise SetupError(
                "The store was in memory, for lack of disk, and is lost. Run `ray up`."
            )
        try:
            return json.decode(self._start.read_bytes(), type=Start)
        except (OSError, DecodeError):
            raise SetupError(
                f"{self.folder} has no head to resume. Run this on the head, as the user that "
                "started it. After `ray stop` or `ray down`, start a new cluster with `ray up`."
            ) from None

    def forget(self) -> None:
        self._start.unlink(missing_ok=True)
        shutil.rmtree(self._store.resolve(), ignore_errors=True)
        if self._store.is_symlink():
            self._store.unlink()

    def find_room(self) -> None:
        """Moves the store into memory if its disk is full, and back later. It must be closed."""
        store, has_room = self._store, shutil.disk_usage(self.folder).free >= _NEEDED_BYTES
        if not (store.is_symlink() or has_room):
            memory = tempfile.mkdtemp(prefix="baton-store-", dir=_MEMORY)
            try:
                shutil.copytree(store, memory, dirs_exist_ok=True)
            except OSError:
                shutil.rmtree(memory)
                raise
            Path(memory).chmod(0o700)
            shutil.rmtree(store)
            store.symlink_to(memory)
            logger.error(
                "The disk is full, so Ray's control store is in memory, until it restarts."
            )
        elif store.is_symlink() and has_room:
            memory = str(store.resolve())
            shutil.rmtree(copy := self.folder / "store.new", ignore_errors=True)  # a failed try's
            shutil.copytree(memory, copy)
            store.unlink()
            copy.rename(store)
            shutil.rmtree(memory)

    def processes(self) -> list[psutil.Process]:
        """Returns the processes of this head, whichever process is their parent now."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(_PATH_VARIABLE) == self.variables[_PATH_VARIABLE]:
                    found += [process, *process.children(recursive=True)]
        return [process for process in set(found) if process.pid != os.getpid()]

    def kill_processes(self) -> None:
        for process in (processes := self.processes()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)

    def keep_list_of_machines(self) -> None:
        """Ray notes in /tmp which machines it has set up. Without that it restarts them all."""
        launch = yaml.safe_load(Path.home().joinpath("ray_bootstrap_config.yaml").read_bytes())
        if launch.get("provider", {}).get("type") != "local":
            return
        link = ray_folder() / f"cluster-{launch['cluster_name']}.state"
        kept = self.folder / "machines.json"
        if not link.is_symlink():
            link.parent.mkdir(parents=True, exist_ok=True)
            if link.exists():
                shutil.move(link, kept)
            link.symlink_to(kept)
