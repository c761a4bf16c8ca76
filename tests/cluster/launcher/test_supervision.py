"""The launcher's decisions, without Ray."""

import os
import shutil
import signal
import socket
import threading
from types import SimpleNamespace

import pytest

from baton.errors import SetupError
from cluster.config import Config, Listen
from cluster.hardware.machine import hold_port, reserve_ports
from cluster.launcher import folders, local, signals
from cluster.launcher.head import cause_of
from cluster.launcher.watchdog import FROZEN_CHECKS, Part, Watchdog


def test_only_an_unbroken_silence_loses_a_part():
    watchdog, part = Watchdog(), Part("The raylet", bool)
    for _ in range(3):
        watchdog.hear(part)
        assert not any(watchdog.check() for _ in range(FROZEN_CHECKS - 1))
    assert watchdog.check() == "The raylet has not answered for 45 s."


def test_a_part_that_can_be_restarted_is_restarted_before_it_is_lost():
    watchdog, restarted = Watchdog(), threading.Event()
    watchdog.hear(Part("The controller", bool, 100, restarted.set))
    assert not any(watchdog.check() for _ in range(99))
    assert restarted.wait(30)
    assert watchdog.check()


@pytest.fixture
def stop_signals(monkeypatch):
    numbers = signal.SIGUSR1, signal.SIGHUP
    before = [signal.signal(number, signal.SIG_DFL) for number in numbers]
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(signals, "time", SimpleNamespace(monotonic=lambda: clock.now))
    yield signals.StopSignals(numbers), clock
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def test_only_a_deliberate_second_signal_cuts_the_drain_and_none_cuts_the_clean_up(stop_signals):
    stop, clock = stop_signals
    with pytest.raises(SystemExit):
        signal.raise_signal(signal.SIGUSR1)
    survived = []
    with stop.draining():
        for clock.now, number in ((0, signal.SIGUSR1), (1, signal.SIGHUP), (2, signal.SIGUSR1)):
            signal.raise_signal(number)
            survived.append(clock.now)
    signal.raise_signal(signal.SIGUSR1)
    assert survived == [0, 1]


def test_a_first_signal_does_not_cut_the_drain_after_a_failure(stop_signals):
    stop, _ = stop_signals
    steps = []
    with stop.draining():
        signal.raise_signal(signal.SIGUSR1)
        steps.append("drained")
    assert steps == ["drained"]


def test_a_reserved_port_stays_held_and_a_server_can_listen_on_it():
    for port in reserve_ports(2):
        socket.create_server(("127.0.0.1", port)).close()
        with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
            stranger.bind(("127.0.0.1", port))


def test_clusters_that_start_together_get_their_own_grpc_ports(monkeypatch):
    with hold_port() as a, hold_port() as b, hold_port() as c:  # let go, for the launcher to hold
        default, *ports = (holder.getsockname()[1] for holder in (a, b, c))
    monkeypatch.setattr(local, "DEFAULT_GRPC_PORT", default)
    first, second = (local._hold_ports(Listen(port=port), "127.0.0.1") for port in ports)
    with first as one, second as other:
        assert one == default != other
        for port in (one, other, *ports):
            with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
                stranger.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port), reuse_port=True).close()


def test_a_restart_keeps_the_log(tmp_path):
    config = Config(models=[], state_dir=str(tmp_path))
    for text in ("crash", "start"):
        folders.write_log(log := folders.prepare_log(config), text)
    assert [line.split()[-1] for line in log.read_text().splitlines()] == ["crash", "start"]


def test_the_scratch_folder_goes_where_there_is_room(monkeypatch):
    free = {"/dev/shm": 1 << 30}
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free.get(path, 0)))
    os.rmdir(scratch := folders.make_scratch())  # noqa: PTH106
    assert str(scratch.parent) == "/dev/shm"
    free.clear()
    with pytest.raises(SetupError, match="writable space"):
        folders.make_scratch()


def test_haproxys_alert_is_the_cause_of_its_failure():
    error = RuntimeError(
        "Traceback\nHAProxy crashed during startup: [NOTICE] (6) : version\n"
        "[ALERT]    (6) : Binding: cannot bind socket (Address already in use)\n"
        "[ALERT]    (6) : Some protocols failed to start their listeners! Exiting."
    )
    assert cause_of(error) == "HAProxy: Binding: cannot bind socket (Address already in use)"
