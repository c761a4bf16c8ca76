"""The NIXL agents that a rank reads from, and the back end that reaches each."""

import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, msgpack

from kvtransfer.memory.pool import Memory
from kvtransfer.transport import efa

logger = logging.getLogger(__name__)


class _Contact(Struct):
    """What `Shard.agent` holds."""

    name: str
    metadata: bytes  # NIXL's own
    node: str
    pid: int
    backends: list[str]  # those that the pools are registered with
    ipc_handles: list[bytes]  # of its pools on a GPU


@dataclass
class Holder:
    name: str
    backend: str
    mappings: list[int]  # where its pools are mapped in this process


class Holders:
    """Only the transfer thread may use it. A holder's key is its `Shard.agent`.

    A holder answers LIBFABRIC's handshake only once for each reader, and a second one blocks for a
    minute and fails. So such a holder is never removed, and one that NIXL drops is left to UCX.
    """

    def __init__(self, nixl: Any, memories: Sequence[Memory], backends: list[str]) -> None:
        handles = [_export(memory.address) for memory in memories if memory.gpu is not None]
        node, metadata = socket.gethostname(), nixl.get_agent_metadata()
        self._nixl = nixl
        self._own = _Contact(nixl.name, metadata, node, os.getpid(), backends, handles)
        self.contact = msgpack.encode(self._own)
        self.known: dict[bytes, Holder] = {}
        self._greeted: set[str] = set()  # the names of those that LIBFABRIC has connected to
        self._lost: set[str] = set()  # those of them that NIXL has dropped since

    def connect(self, key: bytes) -> Holder:
        if key not in self.known:
            own, other = self._own, msgpack.decode(key, type=_Contact)
            is_near = other.node == own.node  # within a node, UCX's CUDA IPC is the fastest
            uses_efa = not is_near and efa.BACKEND in set(own.backends) & set(other.backends)
            if other.name in self._greeted and not self._nixl.check_remote_metadata(other.name):
                self._lost.add(other.name)
            self._nixl.add_remote_agent(other.metadata)
            backend = efa.BACKEND if uses_efa and other.name not in self._lost else "UCX"
            if backend == efa.BACKEND:
                self._greeted.add(other.name)
            handles = other.ipc_handles if is_near and other.pid != own.pid else []
            self.known[key] = Holder(other.name, backend, list(filter(None, map(_map, handles))))
        return self.known[key]

    def disconnect(self, key: bytes) -> None:
        """No read may be running from it."""
        holder = self.known.pop(key)
        try:
            if holder.backend != efa.BACKEND:
                self._nixl.remove_remote_agent(holder.name)
        except Exception as error:  # NIXL drops a dead peer by itself
            logger.debug("A NIXL peer could not be removed: %r", error)
        for mapping in holder.mappings:
            try:
                _cuda().ipcCloseMemHandle(mapping)
            except RuntimeError as error:
                logger.warning("A peer's KV pool stays mapped, and so allocated: %s", error)


def _export(address: int) -> bytes:
    try:
        return _cuda().ipcGetMemHandle(address)
    except RuntimeError as error:  # as under WSL; UCX then takes another transport, and says so
        logger.debug("The KV pool cannot be shared by CUDA IPC: %s", error)
        return b""


def _map(ipc_handle: bytes) -> int | None:
    """Keeps a neighbour's pool mapped for as long as that neighbour is connected.

    A mapped pool stays allocated after its process has died. UCX's own cache of mappings never
    lets go, so it is off, and UCX maps the pool for every read. CUDA counts the mappings of a
    handle, so while this one is held, UCX's only change that count.
    """
    try:
        return _cuda().ipcOpenMemHandle(ipc_handle) if ipc_handle else None
    except RuntimeError as error:  # then UCX cannot map it either, and its transport is reported
        logger.debug("A peer's KV pool could not be mapped: %s", error)
        return None


def _cuda() -> Any:
    from cupy.cuda import runtime  # installed only for GPUs

    return runtime
