"""This machine's free memory, cores and ports."""

import math
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from baton.errors import SetupError
from baton.link import host_port

_CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> int:
    """Returns bytes, within the container's limit if there is one."""
    free = psutil.virtual_memory().available
    for folder in _cgroups():
        with suppress(OSError, ValueError, KeyError):  # "max" means no limit
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            used = int((folder / "memory.current").read_text()) - int(stats["inactive_file"])
            free = min(free, int((folder / "memory.max").read_text()) - used)
    return free


def usable_cores() -> int:
    """Counts physical cores, because the CPU kernels gain nothing from SMT."""
    cores = len(os.sched_getaffinity(0))
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    for folder in _cgroups():
        with suppress(OSError, ValueError):
            quota, period = (folder / "cpu.max").read_text().split()
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _cgroups() -> list[Path]:
    """This process's control group and those above it."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                return [_CGROUP / folder for folder in (own, *own.parents)]
    return []


def check_port(host: str, port: int, setting: str) -> str:
    """Raises unless the port is free. Returns the address of `host`, preferring IPv4."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        with socket.socket(family, kind) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
        return str(address[0])
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SetupError(
            f"Cannot listen on {host_port(host, port)}: {reason}. Change {setting} or --host."
        ) from None


def hold_port(
    address: str = "127.0.0.1", port: int = 0, option: int = socket.SO_REUSEADDR
) -> socket.socket:
    """Binds a port without listening, which reserves it for a server that sets the same option.

    Until the socket is closed, the kernel gives the port to no process that asks for any free one.
    """
    family, kind, _, _, where = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
    with ExitStack() as stack:
        holder = stack.enter_context(socket.socket(family, kind))
        holder.setsockopt(socket.SOL_SOCKET, option, 1)
        holder.bind(where)
        stack.pop_all()
    return holder


def reserve_ports(count: int) -> list[int]:
    """Returns ports for servers that are yet to start, held until this process ends.

    A port that is merely free may go to another process while its server is starting.
    """
    holders = [hold_port() for _ in range(count)]
    ports = [holder.getsockname()[1] for holder in holders]
    for holder in holders:
        holder.detach()
    return ports
