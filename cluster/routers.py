"""Probes and drains this machine's routers, through the sockets of `router/control.py`."""

import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct


class Probe(Struct):
    ready: bool  # as `/health` would say
    workers: int  # that it has a link to
    requests: int  # that are running


def probe_routers(folder: Path, seconds: float) -> list[Probe]:
    """Leaves out the routers that are dead, or do not answer in time."""
    return _ask_all(folder, b"probe\n", seconds)


def drain_routers(folder: Path, seconds: float) -> list[Probe]:
    """Returns when they have ended their requests and written their usage, or after `seconds`."""
    return _ask_all(folder, b"drain\n", seconds)


def _ask_all(folder: Path, line: bytes, seconds: float) -> list[Probe]:
    paths = list(folder.glob("router-*.sock"))
    threads = ThreadPoolExecutor(len(paths) or 1)
    try:
        return list(filter(None, threads.map(partial(_ask, line, seconds), paths)))
    finally:
        threads.shutdown(wait=False)  # a signal must not wait for a drain


def _ask(line: bytes, seconds: float, path: Path) -> Probe | None:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(seconds)
            connection.connect(str(path))
            connection.sendall(line)
            with connection.makefile("rb") as lines:
                return msgspec.json.decode(lines.readline(), type=Probe)
    except (OSError, msgspec.DecodeError):
        return None
