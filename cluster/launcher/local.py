"""Starts a cluster on this machine, watches it, and stops all of it."""

import os
import select
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import msgspec
import psutil

from baton.errors import SetupError
from cluster.client import url_for
from cluster.config import DEFAULT_GRPC_PORT, Config, Listen
from cluster.config.flags import Flags
from cluster.hardware.machine import check_port, hold_port
from cluster.hooks.ingress_limits import CONNECTIONS, room_for, shortage
from cluster.launcher import folders
from cluster.launcher.environment import local_environment
from cluster.launcher.ingress import probe_ingress
from cluster.launcher.settings import build_launch, prepare_database
from cluster.launcher.signals import StopSignals
from cluster.launcher.watchdog import CHECK_SECONDS, FROZEN_CHECKS, Pulse
from cluster.output import display
from cluster.output.display import Report
from cluster.output.terminal import plural
from cluster.planning.launch import ClusterPlan, Launch
from cluster.processes import adopt_orphans, kill_descendants, raise_open_files
from cluster.routers import drain_routers, probe_routers

_HEAD_MODULE = "cluster.launcher.head"
READY_SECONDS = 120  # from Serve reporting RUNNING until the cluster must answer
_STARTING_CHECKS = 600  # the head is silent while it loads a library, which a slow disk prolongs
_USAGE_SECONDS = 10  # after `drain_seconds`, for routers to write their usage
_FLUSH_SECONDS = 3  # after that, for HAProxy to pass on the last bytes
_POLL_SECONDS = 0.1


class LocalCluster:
    def __init__(self, launch: Launch, needs_keys: bool, head: int, reports: int) -> None:
        """`head` is a process id, and `reports` a descriptor of the pipe that it writes to."""
        self.launch, self.needs_keys = launch, needs_keys
        self._scratch, self._drain_seconds = Path(launch.scratch), launch.settings.drain_seconds
        self._processes, self._patience = {"Ray's driver": head}, _STARTING_CHECKS
        self._reports = self._read(reports)

    @property
    def url(self) -> str:
        return url_for(self.launch.host, self.launch.port)

    def await_ready(self, on_report: Callable[[Report], None]) -> None:
        while not (report := next(self._reports)).ready:
            if report.stage:
                on_report(report)
        self._patience = FROZEN_CHECKS
        for polls in count():
            if not (problem := self._unreadiness()):
                return
            if polls * _POLL_SECONDS > READY_SECONDS:
                raise self._failure(f"The cluster has started, but {problem}.")
            self._check_processes()
            time.sleep(_POLL_SECONDS)

    def watch(self) -> None:
        """Blocks until the cluster has lost a part for good, and then raises."""
        for _ in self._reports:
            pass

    def drain(self) -> None:
        """Returns when the routers have ended their requests and written their usage."""
        if requests := sum(probe.requests for probe in probe_routers(self._scratch, 1)):
            display.say(
                f"Stopping: {plural(requests, 'request')} may run for {self._drain_seconds:g} s "
                "more. Ctrl-C or SIGTERM again stops at once."
            )
        if not drain_routers(self._scratch, self._drain_seconds + _USAGE_SECONDS):
            return
        deadline = time.monotonic() + _FLUSH_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)  # also for a HAProxy from before a reload, which is not asked
            if not (ingress := probe_ingress(self._scratch, 1)) or not ingress.requests:
                return

    def _read(self, pipe: int) -> Iterator[Pulse]:
        """Raises once the head reports an error, falls silent or ends."""
        silence, rest = 0, b""
        while silence < self._patience:
            self._check_processes()
            if not select.select([pipe], [], [], CHECK_SECONDS)[0]:
                silence += 1
                continue
            if not (data := os.read(pipe, 1 << 16)):
                self._check_processes()
                raise self._failure("Ray's driver has died.")
            silence, (*lines, rest) = 0, (rest + data).split(b"\n")
            for line in lines:
                pulse = msgspec.json.decode(line, type=Pulse)
                if pulse.error:
                    self._check_processes()
                    raise self._failure(pulse.error)
                if pulse.drain_seconds is not None:
                    self._drain_seconds = pulse.drain_seconds
                self._processes = pulse.processes | self._processes
                yield pulse
        raise self._failure(f"Ray's driver has not answered for {self._patience} s.")

    def _check_processes(self) -> None:
        """Ray's processes take one another down, so all that have ended are named."""
        if ended := [name for name, pid in self._processes.items() if not _is_running(pid)]:
            raise self._failure(f"The cluster has lost {', '.join(ended)}.")

    def _unreadiness(self) -> str | None:
        expected = sum(group.workers for group in self.launch.groups)
        probes = probe_routers(self._scratch, 5)
        if not probes:
            return "no router answers"
        if (linked := min(probe.workers for probe in probes)) < expected:
            return f"a router has reached only {linked} of {plural(expected, 'worker')}"
        if not (ingress := probe_ingress(self._scratch, 5)) or not ingress.routers:
            return f"HAProxy does not serve {self.url}"
        return None

    def _failure(self, cause: str) -> SetupError:
        folders.keep_ray_errors(self._scratch, self.launch.log)
        folders.write_log(self.launch.log, cause)
        return SetupError(f"{cause} (log: {self.launch.log})")


def _is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def _hold_ports(listen: Listen, address: str) -> Iterator[int]:
    """Keeps Ray from taking the public ports, even while their servers restart.

    Yields the gRPC port. If the default one is taken, that is any free one.
    """
    with ExitStack() as stack:
        stack.enter_context(hold_port(address, listen.port))
        if listen.grpc_port:
            holder = hold_port(address, listen.grpc_port)
        else:
            # Routers share the port with SO_REUSEPORT. Held that way, it fails another's check.
            try:
                check_port(address, DEFAULT_GRPC_PORT, "--grpc-port")
                holder = hold_port(address, DEFAULT_GRPC_PORT, socket.SO_REUSEPORT)
            except (SetupError, OSError):
                holder = hold_port(address)
        yield stack.enter_context(holder).getsockname()[1]


def check_listen(listen: Listen) -> str:
    """Returns the address. Raises if a port that the user has chosen is taken."""
    address = check_port(listen.host, listen.port, "--port")
    if listen.grpc_port == listen.port:
        raise SetupError(f"--port and --grpc-port are both {listen.port}; they must differ.")
    if listen.grpc_port:
        check_port(address, listen.grpc_port, "--grpc-port")
    return address


def socket_link(state_folder: Path, port: int) -> Path:
    return state_folder / f"cluster-{port}.sock"


@contextmanager
def start_local(
    config: Config, flags: Flags, plan: ClusterPlan, signals: StopSignals
) -> Iterator[LocalCluster]:
    """On leaving, drains the routers, and then kills every descendant of this process."""
    adopt_orphans()
    if room_for(descriptors := raise_open_files()).crowded < CONNECTIONS:
        display.say(f"{shortage(descriptors)} Raise the hard limit (`ulimit -Hn`) for more.")
    host = check_listen(config.listen)  # again, because planning may have taken a long download
    launch = build_launch(config, plan.groups, host)
    launch.gpus, launch.free_memory = plan.gpus, plan.free_memory
    launch.flags, launch.log_level = flags, config.log_level
    with ExitStack() as stack:
        launch.grpc_port = stack.enter_context(_hold_ports(config.listen, host))
        launch.log = str(folders.prepare_log(config))
        needs_keys = prepare_database(launch.settings)
        launch.scratch = str(scratch := folders.make_scratch())
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        link = socket_link(config.state_folder, launch.port)
        stack.enter_context(folders.linked(link, launch.socket))
        folders.write_log(launch.log, "Starting.")
        stack.callback(folders.write_log, launch.log, "Stopped.")
        ours, theirs = os.pipe()
        stack.callback(os.close, ours)
        stack.callback(kill_descendants)
        # The head has its own session, so that Ctrl-C reaches only the launcher, and its own
        # working directory, so that no worker can import from the caller's.
        head = subprocess.Popen(
            [sys.executable, "-m", _HEAD_MODULE, str(theirs)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs],
            cwd=scratch,
            env=local_environment(scratch, [gpu.uuid for gpu in plan.gpus]),
            start_new_session=True,
        )
        os.close(theirs)
        assert head.stdin
        head.stdin.write(msgspec.json.encode(launch) + b"\n")
        head.stdin.flush()
        cluster = LocalCluster(launch, needs_keys, head.pid, ours)
        try:
            yield cluster
        finally:
            with signals.draining():
                if not signals.is_hurried:
                    cluster.drain()
