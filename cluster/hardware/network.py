"""How this machine reaches the others of its cluster."""

import socket
from contextlib import suppress
from pathlib import Path

import psutil

from baton.errors import SetupError

_RDMA_DEVICES = Path("/sys/class/infiniband")
_ELSEWHERE = "192.0.2.1"  # reserved for examples, so only the default route leads there


def interfaces() -> dict[str, str]:
    """Each IPv4 address of this machine, with its interface."""
    return {
        entry.address: name.partition(":")[0]
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }


def own_address(host: str) -> str | None:
    """Resolves `host`, and returns its address if that belongs to this machine."""
    with suppress(OSError, UnicodeError):
        address = socket.gethostbyname(host)
        # Debian gives a machine's own name 127.0.1.1, which no interface lists.
        if address in interfaces() or address.startswith("127."):
            return address
    return None


def address_towards(host: str | None) -> str:
    """Returns the source address of the route to `host`. Connecting over UDP sends no packet."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host or _ELSEWHERE, 1))
            return probe.getsockname()[0]
    except (OSError, UnicodeError):
        raise SetupError(
            f"This machine has no route to {host or 'other networks'}, so it is not clear which "
            "address the cluster should use. Name one with --address."
        ) from None


def rdma_ports(devices: Path = _RDMA_DEVICES) -> list[str]:
    """Returns the active RDMA ports, including EFA's, as UCX names them."""
    return sorted(
        f"{state.parents[2].name}:{state.parent.name}"
        for state in devices.glob("*/ports/*/state")
        if "ACTIVE" in state.read_text()
    )
