"""Starts a cluster on this machine, and stops all of it."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from baton.errors import SetupError
from cluster.client import fetch_status, url_for
from cluster.config import DEFAULT_GRPC_PORT, Config, Listen
from cluster.config.flags import Flags
from cluster.hardware.machine import check_port, free_ports
from cluster.launcher.environment import local_environment
from cluster.launcher.settings import build_launch, prepare_database
from cluster.output.display import Report
from cluster.planning.launch import ClusterPlan, Launch
from cluster.processes import adopt_orphans, kill_descendants
from router.accounts.keys import digest_of, new_secret

_HEAD_MODULE = "cluster.launcher.head"
READY_SECONDS = 60  # from Serve reporting RUNNING until the cluster must answer
_MAX_FAILED_CHECKS = 12  # after this many failed checks in a row, the cluster counts as lost


@dataclass
class LocalCluster:
    launch: Launch
    needs_keys: bool
    _key: str  # an admin key for the launcher, valid while the cluster runs
    _head: subprocess.Popen
    _reports: BinaryIO

    @property
    def url(self) -> str:
        return url_for(self.launch.host, self.launch.port)

    def await_ready(self, on_report: Callable[[Report], None]) -> None:
        for line in self._reports:
            report = msgspec.json.decode(line, type=Report)
            if report.error:
                raise SetupError(f"{report.error} (log: {self.launch.log})")
            if report.ready:
                return self._await_workers()
            on_report(report)
        raise SetupError(f"Ray stopped while starting; see {self.launch.log}.")

    def watch(self) -> None:
        """Blocks until the cluster has stopped, and then raises."""
        failures = 0
        while self._head.poll() is None and failures < _MAX_FAILED_CHECKS:
            time.sleep(5)
            failures = 0 if self._workers() is not None else failures + 1
        raise SetupError(f"The cluster has stopped; see {self.launch.log}.")

    def _await_workers(self) -> None:
        expected = sum(group.workers for group in self.launch.groups)
        deadline = time.monotonic() + READY_SECONDS
        while (self._workers() or 0) < expected:
            if time.monotonic() > deadline:
                raise SetupError(f"No cluster answers at {self.url}; see {self.launch.log}.")
            time.sleep(0.1)

    def _workers(self) -> int | None:
        try:
            return len(fetch_status(self.url, self._key)["workers"])
        except SetupError:
            return None


def check_listen(listen: Listen) -> tuple[str, int]:
    """Returns the address and the gRPC port. If the default port is taken, picks a free one."""
    address = check_port(listen.host, listen.port, "--port")
    if listen.grpc_port == listen.port:
        raise SetupError(f"--port and --grpc-port are both {listen.port}; they must differ.")
    port = listen.grpc_port or DEFAULT_GRPC_PORT
    try:
        check_port(address, port, "--grpc-port")
    except SetupError:
        if listen.grpc_port:
            raise
        port = listen.port
    return address, free_ports(1)[0] if port == listen.port else port


def socket_link(state_folder: Path, port: int) -> Path:
    return state_folder / f"cluster-{port}.sock"


@contextmanager
def start_local(
    config: Config, flags: Flags, plan: ClusterPlan, host: str, grpc_port: int
) -> Iterator[LocalCluster]:
    """On leaving, kills every descendant of this process."""
    adopt_orphans()
    key = new_secret()
    launch = build_launch(config, plan.groups, host, digest_of(key))
    launch.grpc_port, launch.gpus, launch.free_memory = grpc_port, plan.gpus, plan.free_memory
    launch.flags, launch.log_level = flags, config.log_level
    with ExitStack() as stack:
        log = stack.enter_context(_open_log(config))
        needs_keys = prepare_database(launch.settings)
        # Ray's socket paths must fit in 107 bytes, which a long TMPDIR would break.
        parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= 12 else "/tmp"
        scratch = Path(tempfile.mkdtemp(prefix="baton-", dir=parent))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        stack.callback(kill_descendants)
        launch.log, launch.scratch = log.name, str(scratch)
        link = socket_link(config.state_folder, launch.port)
        link.unlink(missing_ok=True)
        link.symlink_to(launch.socket)
        stack.callback(link.unlink, missing_ok=True)
        ours, theirs = os.pipe()
        reports = stack.enter_context(os.fdopen(ours, "rb"))
        # The head has its own session, so that Ctrl-C reaches only the launcher, and its own
        # working directory, so that no worker can import from the caller's.
        head = subprocess.Popen(
            [sys.executable, "-m", _HEAD_MODULE, str(theirs)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[theirs],
            cwd=scratch,
            env=local_environment(scratch, [gpu.uuid for gpu in plan.gpus]),
            start_new_session=True,
        )
        os.close(theirs)
        assert head.stdin
        head.stdin.write(msgspec.json.encode(launch) + b"\n")
        head.stdin.flush()
        yield LocalCluster(launch, needs_keys, key, head, reports)


def _open_log(config: Config) -> BinaryIO:
    folder = config.state_folder
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"cluster-{config.listen.port}.log"
        path.write_bytes(b"")
        return path.open("ab")  # every process of the cluster appends to it
    except OSError as error:
        raise SetupError(f"Cannot write {folder}: {error.strerror}. Change --state-dir.") from None
