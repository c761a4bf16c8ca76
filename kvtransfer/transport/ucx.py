"""Asks the UCX inside NIXL which transports it has and which it chose. NIXL reports neither."""

import ctypes
import logging
import os
import re
import threading
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

from baton.memfd import memfd_create

logger = logging.getLogger(__name__)

RDMA = ("rc_", "dc_", "srd")  # how the names of its RDMA transports begin

_API_VERSION = (1, 19)
_FEATURES_FIELD, _REMOTE_ACCESS = 1, 2  # UCP_PARAM_FIELD_FEATURES and UCP_FEATURE_RMA
OWN_LOGGING = ("UCX_LOG_FILE", "UCX_LOG_LEVEL", "UCX_PROTO_INFO")

_TABLE_LINE = re.compile(r"\[[\d.]+\] \[[^\]]*\] +[+|]")
_TABLE_TITLE = re.compile(r" (self|intra-node|inter-node) cfg#")
_LARGEST_READS = re.compile(r"\.\.inf +\|([^|]*)\|([^|]*)\|")
_DEVICE = re.compile(r"\w+/[\w:.-]+")


class Choice(NamedTuple):
    """How the largest reads travel."""

    devices: str
    protocol: str = "zero-copy"

    @property
    def is_direct(self) -> bool:
        """Other protocols have the holder's CPU copy the data, even over an RDMA device."""
        return "zero-copy" in self.protocol and "frag host" not in self.protocol

    @property
    def is_tcp(self) -> bool:
        return bool(re.search(r"\btcp/|libfabric/(tcp|sockets)", self.devices))

    def __str__(self) -> str:
        return (
            self.devices if self.is_direct or self.is_tcp else f"{self.devices} ({self.protocol})"
        )


def resources() -> list[str]:
    """Returns each transport and device that this environment allows, such as `tcp/eth0`."""
    ucp, config, context = _loaded("libucp"), c_void_p(), c_void_p()
    if ucp.ucp_config_read(None, None, byref(config)):
        raise OSError("UCX could not read its configuration")
    parameters = (c_uint64 * 32)(_FEATURES_FIELD, _REMOTE_ACCESS)  # ucp_params_t
    status = ucp.ucp_init_version(*_API_VERSION, parameters, config, byref(context))
    ucp.ucp_config_release(config)
    if status:
        raise OSError("UCX could not make a context")
    try:
        return re.findall(r"resource \d+ .* (\w+/\S+)", _describe(ucp, context))
    finally:
        ucp.ucp_cleanup(context)


class Log:
    """Captures UCX's log, where UCX prints a table whenever it picks a transport for a new route.

    The tables are parsed, and all other lines are forwarded to Python's log.
    """

    def __init__(self) -> None:
        self._file = os.fdopen(memfd_create("ucx-log"), "rb", buffering=0)
        self._lock = threading.Lock()
        self._rest = b""
        self._route = ""
        # Each with its route, such as `intra-node`. Peers on different rails share a route.
        self.chosen: list[tuple[str, Choice]] = []
        path = f"/proc/self/fd/{self._file.fileno()}"
        # UCX writes here only if it loads, and makes its contexts, with these set.
        self.environment = {"UCX_LOG_FILE": path, "UCX_PROTO_INFO": "*ucp_get*"}

    def drain(self) -> None:
        with self._lock:
            _loaded("libucs").ucs_log_flush()
            *lines, self._rest = (self._rest + self._file.readall()).split(b"\n")
            for line in lines:
                self.parse_line(line.decode(errors="replace"))

    def parse_line(self, line: str) -> None:
        if not _TABLE_LINE.match(line):
            if line.strip():
                logger.log(logging.ERROR if " ERROR " in line else logging.WARNING, "%s", line)
        elif title := _TABLE_TITLE.search(line):
            self._route = title[1]
        elif row := _LARGEST_READS.search(line):
            devices = ", ".join(dict.fromkeys(_DEVICE.findall(row[2])))
            if (found := (self._route, Choice(devices, row[1].strip()))) not in self.chosen:
                self.chosen.append(found)


@cache
def process_log() -> Log | None:
    """Returns None if the operator has configured UCX's logging, which is then left alone."""
    return None if any(name in os.environ for name in OWN_LOGGING) else Log()


@cache
def _loaded(library: str) -> ctypes.CDLL:
    """Finds the loaded copy, since the wheel renames it and the system may have another."""
    found = re.search(rf"/.*/{library}[-.].*", Path("/proc/self/maps").read_text())
    if not found:
        raise OSError(f"{library} is not loaded")
    return ctypes.CDLL(found[0])


def _describe(ucp: ctypes.CDLL, context: c_void_p) -> str:
    libc, text, size = ctypes.CDLL(None), c_char_p(), c_size_t()
    libc.open_memstream.restype = c_void_p
    stream = c_void_p(libc.open_memstream(byref(text), byref(size)))
    ucp.ucp_context_print_info(context, stream)
    libc.fclose(stream)
    description = (text.value or b"").decode(errors="replace")
    libc.free(text)
    return description
