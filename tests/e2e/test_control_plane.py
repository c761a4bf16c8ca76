"""A cluster that loses a part of Ray, or its disks, heals or exits with the cause."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from cluster.launcher.watchdog import FROZEN_CHECKS
from tests.support.http import wait_for
from tests.support.needs import need, need_program
from tests.support.server import BATON, Server, survivors

slow, long = pytest.mark.slow, pytest.mark.long
FLAGS = ("--prefill", 0, "--drain-seconds", 300)
STREAM = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "stream": True}
HAPROXY, MANAGER, CONTROLLER = "/haproxy -db", "ray::HAProxyManager", "ray::ServeController"
RAYLET, STORE, HEAD = "raylet/raylet ", "gcs/gcs_server ", "cluster.launcher.head"
# The state folder and the temporary one become small disks that only the cluster sees.
SMALL_DISKS = """
mount -t tmpfs -o size=1m tmpfs "$PWD" && mount -t tmpfs -o size=32m tmpfs /mnt || exit
cat /dev/zero > "$PWD/filler" 2> /dev/null
TMPDIR=/mnt exec "$@"
"""


def answers(server):
    with suppress(httpx.TransportError):
        body = {"prompt": "Hi", "max_tokens": 2}
        return server.http.post("/v1/completions", json=body, timeout=5).is_success
    return False


def replace(server, title, number):
    """Signals the processes with this title, and waits until the cluster works without them."""
    old = server.titled(title)
    assert old
    for process in old:
        process.send_signal(number)
    wait_for(lambda: server.titled(title) and not survivors(old) and answers(server), 240)


@contextmanager
def streaming(server, **fields):
    with server.http.stream("POST", "/v1/completions", json=STREAM | fields) as reply:
        lines = filter(None, reply.iter_lines())
        next(lines)
        yield lines


def is_refusing(server):
    with suppress(httpx.TransportError):
        return server.http.get("/health").status_code == 503
    return True


def last_line(server):
    return server.output.splitlines()[-1]


@slow
@pytest.mark.timeout(900)
def test_on_full_disks_a_cluster_starts_replaces_its_processes_and_drains(
    tiny_folder, tmp_path, tmp_path_factory
):
    need_program("unshare")
    private = ["unshare", "--mount"] + ["--map-root-user"] * (os.geteuid() != 0)
    allowed = subprocess.run([*private, "true"], capture_output=True).returncode == 0
    need(allowed, "making a mount namespace needs a privilege that this user lacks")
    command = [*private, "sh", "-c", SMALL_DISKS, "sh", BATON]
    flags = (*FLAGS, "--database", tmp_path_factory.mktemp("database") / "baton.db")
    with Server(tmp_path, tiny_folder, *flags, command=command) as server:
        root = Path(f"/proc/{server.process.pid}/root")
        state = root / tmp_path.relative_to("/")
        log = state / f"cluster-{server.port}.log"
        assert list(root.glob("mnt/baton-*"))
        with pytest.raises(OSError, match="No space"):
            (root / "mnt/filler").write_bytes(bytes(32 << 20))
        (worker,) = server.workers()
        psutil.Process(worker["pid"]).kill()
        server.routers()[0].kill()
        replace(server, HAPROXY, signal.SIGKILL)
        assert server.workers()[0]["id"] != worker["id"]
        assert log.read_text() == ""

        (state / "filler").unlink()
        assert answers(server)
        wait_for(lambda: '"event": "request"' in log.read_text())

        processes = server.descendants()
        with streaming(server) as lines:
            server.process.terminate()
            assert list(lines)[-1] == "data: [DONE]"
        assert (server.process.wait(60), survivors(processes)) == (0, [])
        assert last_line(server).startswith("Stopping: 1 request may run for 300 s")


@slow
def test_without_its_control_store_a_cluster_drains_and_exits_and_keeps_its_log(
    tiny_folder, tmp_path
):
    with Server(tmp_path, tiny_folder, *FLAGS) as server:
        processes = server.descendants()
        with streaming(server, n=4) as lines:
            server.titled(STORE)[0].kill()
            wait_for(lambda: is_refusing(server))
            assert list(lines)[-1] == "data: [DONE]"
        assert (server.process.wait(60), survivors(processes)) == (1, [])
        assert last_line(server).startswith("Error: The cluster has lost Ray's control store")
    assert "has lost Ray's control store" in (tmp_path / f"cluster-{server.port}.log").read_text()


@slow
def test_a_second_signal_does_not_wait_for_requests(tiny_folder, tmp_path):
    with Server(tmp_path, tiny_folder, *FLAGS) as server:
        processes = server.descendants()
        with streaming(server, n=64) as lines:
            server.process.send_signal(signal.SIGHUP)
            wait_for(lambda: "Stopping" in server.output)
            time.sleep(0.2)
            server.process.send_signal(signal.SIGINT)
            with pytest.raises(httpx.TransportError):
                list(lines)
        assert (server.process.wait(60), survivors(processes)) == (0, [])


@long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize(
    ("title", "name"),
    [
        (RAYLET, "raylet"),
        (STORE, "control store"),
        (HEAD, "driver"),
        ("ray::RuntimeEnvAgent", "runtime env agent"),
        ("ray::DashboardAgent", "dashboard agent"),
    ],
    ids=["raylet", "store", "driver", "env-agent", "dashboard-agent"],
)
def test_losing_a_part_that_nothing_restarts_ends_the_cluster(
    title, name, number, tiny_folder, tmp_path
):
    with Server(tmp_path, tiny_folder, *FLAGS) as server:
        processes = server.descendants()
        server.titled(title)[0].send_signal(number)
        assert (server.process.wait(3 * FROZEN_CHECKS), survivors(processes)) == (1, [])
        assert name in last_line(server)


@long
@pytest.mark.timeout(1800)
def test_serve_heals_and_a_suspended_machine_loses_nothing(tiny_folder, tmp_path):
    with Server(tmp_path, tiny_folder, *FLAGS) as server:
        workers = [worker["id"] for worker in server.workers()]
        replace(server, MANAGER, signal.SIGKILL)
        for title in (HAPROXY, MANAGER, CONTROLLER):
            replace(server, title, signal.SIGSTOP)
        replace(server, ":baton:router", signal.SIGKILL)  # which takes a controller

        everything = [psutil.Process(server.process.pid), *server.descendants()]
        for action, seconds in ((psutil.Process.suspend, 130), (psutil.Process.resume, 60)):
            for process in everything:
                with suppress(psutil.NoSuchProcess):
                    action(process)
            time.sleep(seconds)
        assert answers(server), server.output
        assert [worker["id"] for worker in server.workers()] == workers
