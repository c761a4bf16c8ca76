"""The process that starts Ray's head on one of several machines, and starts it again if it fails.

Do not rename this file: `ray stop` signals every process with `monitor.py` in its command line.
"""

import logging
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from baton.errors import SetupError
from baton.memfd import memfd_create
from cluster import hooks
from cluster.hooks.logs import LINE_FORMAT, log_to
from cluster.hooks.node import HEARTBEAT_PREFIX
from cluster.launcher.head_store import HeadStore
from cluster.processes import adopt_orphans, kill_descendants
from cluster.routers import drain_routers
from router.settings import CONTROL_VARIABLE, DEFAULT_DRAIN_SECONDS

logger = logging.getLogger("cluster.head")

_POLL_SECONDS = 1
_STOP_SECONDS = 12  # `ray stop` ends the raylet up to 8 s before it signals this process
_CALL_SECONDS = 3
# A part is hung after about a minute. Checks are counted, so that a busy machine gets longer.
_STORE_CHECKS, _CONTROLLER_CHECKS = 15, 60
_RESPAWN_SECONDS = 10  # between the starts of a part that keeps dying
# The head's processes, by the ends of their programs' paths. The raylet is the parent of the rest.
_PARTS = {
    "raylet": "/raylet/raylet",
    "control store": "/gcs_server",
    "autoscaler": "/monitor.py",
    "dashboard": "/dashboard.py",
}


def start_head(store: HeadStore) -> int:
    """Returns the status of the first `ray start`, and leaves the monitor running if it is 0."""
    start = store.load()
    monitor = subprocess.Popen(
        [sys.executable, __file__, store.folder],
        env=start.environment,
        cwd=start.directory if Path(start.directory).is_dir() else "/",
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    assert monitor.stdout
    output = monitor.stdout.read().decode(errors="replace")
    said, _, status = output.rpartition("\0")
    if not status.isdigit():
        raise SetupError(f"The head's monitor has failed: {output.strip()}")
    print(said, end="")
    return int(status)


def is_monitored(store: HeadStore) -> bool:
    lines = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return any(line[1:] == [__file__, str(store.folder)] for line in lines)


class _Part:
    def __init__(self, process: psutil.Process) -> None:
        self.process, self.command, self._env = process, process.cmdline(), process.environ()
        self._spawned = -math.inf

    @property
    def needs_respawn(self) -> bool:
        return not self.process.is_running() and time.monotonic() > self._spawned + _RESPAWN_SECONDS

    def respawn(self) -> None:
        self.process = psutil.Process(_spawn(self.command, env=self._env).pid)
        self._spawned = time.monotonic()


class _Head:
    def __init__(self, store: HeadStore) -> None:
        self._store, self._command = store, store.load().command
        self._gcs: Any = None

    def start(self) -> tuple[int, bytes]:
        """Returns the status and the output of `ray start`."""
        self._find_room()
        # A file, since Ray's daemons would hold a pipe open.
        with os.fdopen(memfd_create("ray-start"), "w+b") as output:
            status = _spawn(self._command, stdout=output, stderr=output).wait()
            output.seek(0)
            said = output.read()
        self._parts: dict[str, _Part] = {}
        for process in psutil.Process().children():
            with suppress(psutil.Error):
                for name, ending in _PARTS.items():
                    if any(word.endswith(ending) for word in process.cmdline()[:3]):
                        self._parts[name] = _Part(process)
        if status or not {"control store", "raylet"} <= self._parts.keys():
            kill_descendants()
            return abs(status) or 1, said + b"Ray's head has not started.\n"
        self._failed_calls = self._missed_beats = 0
        self._beats: dict[psutil.Process, int] = {}
        return 0, said

    def check(self) -> str | None:
        """Restarts the parts that routers can outlive, and returns why the whole must restart."""
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not self._parts["raylet"].process.is_running():
            return "its raylet has died"
        for name, part in self._parts.items():
            if name != "raylet" and part.needs_respawn:
                logger.error("Ray's %s has died. Starting it again.", name)
                if name == "control store":  # which dies when it cannot write
                    self._find_room()
                part.respawn()
        try:
            is_alive = any(node.is_head_node for node in self._nodes())
        except Exception:  # Ray raises several kinds
            self._failed_calls += 1
            if self._failed_calls % _STORE_CHECKS == 0:
                _kill_hung("Ray's control store", self._parts["control store"].process)
            return None
        self._failed_calls = 0
        self._check_controller()
        return None if is_alive else "its raylet does not answer"

    def _find_room(self) -> None:
        try:
            self._store.find_room()
        except OSError as error:
            logger.error("Ray's control store cannot be moved: %s", error)

    def _check_controller(self) -> None:
        """Ray starts another once it is killed."""
        before, self._beats = self._beats, {}
        for file in Path(os.environ[CONTROL_VARIABLE]).glob(f"{HEARTBEAT_PREFIX}*"):
            with suppress(OSError):
                if process := _descendant(file.name.removeprefix(HEARTBEAT_PREFIX)):
                    self._beats[process] = file.stat().st_mtime_ns
                else:
                    file.unlink()
        self._missed_beats = self._missed_beats + 1 if self._beats == before else 0
        if self._missed_beats == _CONTROLLER_CHECKS:
            for process in self._beats:
                _kill_hung("Serve's controller", process)

    def stop_other_nodes(self) -> None:
        others = [node.node_id for node in self._nodes() if not node.is_head_node]
        self._gcs.drain_nodes(others, timeout=_CALL_SECONDS)

    def _nodes(self) -> list[Any]:
        from ray._raylet import GcsClient  # type: ignore[attr-defined]

        if not self._gcs:
            flag = next(w for w in self._parts["raylet"].command if w.startswith("--gcs-address"))
            self._gcs = GcsClient(address=flag.partition("=")[2])
        nodes = self._gcs.get_all_node_info(timeout=_CALL_SECONDS).values()
        return [node for node in nodes if node.state == node.ALIVE]


def _descendant(pid: str) -> psutil.Process | None:
    with suppress(psutil.Error, ValueError):
        if psutil.Process() in (process := psutil.Process(int(pid))).parents():
            return process
    return None


def _kill_hung(name: str, process: psutil.Process) -> None:
    logger.error("%s does not answer, and is being restarted.", name)
    with suppress(psutil.NoSuchProcess):
        process.kill()


def _spawn(command: list[str], **options: Any) -> subprocess.Popen:
    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])

    return subprocess.Popen(command, preexec_fn=unblock, **options)


def _wait(seconds: float, head: _Head, store: HeadStore) -> None:
    """Exits on SIGTERM. Only `ray stop` ends the cluster: a reboot must leave the workers be."""
    if not (received := signal.sigtimedwait([signal.SIGTERM], seconds)):
        return
    try:
        if "stop" in (words := psutil.Process(received.si_pid).cmdline()) and _is_ray(words):
            logger.info("`ray stop` ends the cluster.")
            store.forget()
            head.stop_other_nodes()
    except Exception as error:
        logger.warning("The other nodes were not told to stop: %r", error)
    os._exit(0)


def _is_ray(words: list[str]) -> bool:
    return any(Path(word).name in ("ray", "ray.scripts.scripts") for word in words)


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # so that its sender can be read
    adopt_orphans()
    store = HeadStore(Path(sys.argv[1]))
    head = _Head(store)
    store.keep_list_of_machines()
    status, said = head.start()
    with suppress(OSError):  # `baton node` was interrupted
        os.write(1, b"%s\0%d" % (said, status))
    if status:
        return
    for descriptor in (1, 2):  # closes the pipe to `baton node`, which then returns
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    log_to(Path(os.environ[hooks.LOG_VARIABLE]))
    logging.basicConfig(format=LINE_FORMAT, level=logging.INFO)
    while True:
        while not (lost := head.check()):
            _wait(_POLL_SECONDS, head, store)
        _wait(_STOP_SECONDS, head, store)
        logger.error("Restarting the head, since %s. The other nodes go on.", lost)
        drain_routers(Path(os.environ[CONTROL_VARIABLE]), DEFAULT_DRAIN_SECONDS)
        kill_descendants()
        while (result := head.start())[0]:
            logger.error("The head cannot start: %s", result[1].decode(errors="replace"))
            _wait(_STOP_SECONDS, head, store)


if __name__ == "__main__":
    main()
