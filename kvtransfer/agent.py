"""The NIXL agent. It takes no locks and copies inside its calls, so it has a thread of its own."""

import logging
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
from nixl_cu12 import nixl_agent, nixl_agent_config

from baton.errors import SetupError
from kvtransfer.layout import PoolMemory
from kvtransfer.messages import Hello

logger = logging.getLogger(__name__)

# NIXL's own progress thread spins a whole core, so this one polls instead. A holder must poll
# too, or its readers hang; it does so slowly even without leases, to let abandoned reads end.
_BUSY_POLL, _IDLE_POLL = 0.001, 1.0


@dataclass
class _Transfer:
    holder: bytes
    handle: Any
    local: Sequence[int]
    result: Future[list[bytes] | None]


class Agent:
    def __init__(self, name: str, memory: PoolMemory) -> None:
        self._memory = memory
        self._nixl = nixl_agent(name, nixl_agent_config(enable_prog_thread=False))
        if "UCX" not in self._nixl.backends:
            raise SetupError("NIXL could not load its UCX back end. Reinstall nixl-cu12.")
        region = [(memory.address, memory.blocks.nbytes, 0, "")]
        self._registration = self._nixl.register_memory(region, "DRAM")
        self.hello = Hello(self._nixl.get_agent_metadata(), memory.address)
        self._holders: dict[bytes, str] = {}  # metadata to agent name
        self._leaving: set[bytes] = set()
        self._transfers: list[_Transfer] = []
        self._serving = False
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="baton-transfer", daemon=True)
        self._thread.start()

    def read(
        self, holder: Hello, remote: Sequence[int], local: Sequence[int]
    ) -> Future[list[bytes] | None]:
        """Resolves only once no more bytes can land: to their checksums, or None on failure."""
        result: Future[list[bytes] | None] = Future()
        self._jobs.put(lambda: self._start(holder, remote, local, result))
        return result

    def checksums(self, blocks: Sequence[int]) -> Future[list[bytes]]:
        result: Future[list[bytes]] = Future()
        self._jobs.put(lambda: result.set_result(self._memory.checksums(blocks)))
        return result

    def forget(self, holder: Hello) -> None:
        self._jobs.put(lambda: self._leaving.add(holder.agent))

    def set_serving(self, serving: bool) -> None:
        """Says whether a peer may be reading."""
        if serving != self._serving:
            self._serving = serving
            self._jobs.put(lambda: None)

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(timeout=5)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def _run(self) -> None:
        while True:
            try:
                busy = self._serving or self._transfers
                if (job := self._jobs.get(timeout=_BUSY_POLL if busy else _IDLE_POLL)) is None:
                    break
                job()
            except queue.Empty:
                pass
            self._nixl.get_new_notifs()
            self._transfers = [t for t in self._transfers if not self._has_ended(t)]
            for holder in self._leaving - {transfer.holder for transfer in self._transfers}:
                self._leaving.remove(holder)
                self._drop(holder)
        if not self._transfers:
            self._nixl.deregister_memory(self._registration)

    def _start(
        self, holder: Hello, remote: Sequence[int], local: Sequence[int], result: Future
    ) -> None:
        handle = None
        try:
            if holder.agent not in self._holders:
                self._holders[holder.agent] = self._nixl.add_remote_agent(holder.agent)
            handle = self._nixl.initialize_xfer(
                "READ",
                self._descriptors(self._memory.address, local),
                self._descriptors(holder.address, remote),
                self._holders[holder.agent],
            )
            self._nixl.transfer(handle)
        except Exception as error:  # NIXL's errors share no other base
            logger.warning("A NIXL read could not start: %r", error)
            self._release(handle)
            self._leaving.add(holder.agent)
            result.set_result(None)
        else:
            self._transfers.append(_Transfer(holder.agent, handle, local, result))

    def _has_ended(self, transfer: _Transfer) -> bool:
        try:
            state = self._nixl.check_xfer_state(transfer.handle)
        except Exception as error:
            logger.warning("A NIXL read failed: %r", error)
            self._leaving.add(transfer.holder)  # the next read connects afresh
            state = "ERR"
        if state == "PROC":
            return False
        self._release(transfer.handle)
        done = state == "DONE"
        transfer.result.set_result(self._memory.checksums(transfer.local) if done else None)
        return True

    def _release(self, handle: Any) -> None:
        try:
            if handle is not None:
                self._nixl.release_xfer_handle(handle)
        except Exception as error:
            logger.debug("A NIXL handle could not be released: %r", error)

    def _drop(self, holder: bytes) -> None:
        try:
            if name := self._holders.pop(holder, None):
                self._nixl.remove_remote_agent(name)
        except Exception as error:  # NIXL drops a dead peer by itself
            logger.debug("A NIXL peer could not be removed: %r", error)

    def _descriptors(self, base: int, blocks: Sequence[int]) -> Any:
        size = self._memory.block_bytes
        rows = np.array([(base + block * size, size, 0) for block in blocks], dtype=np.uint64)
        return self._nixl.get_xfer_descs(rows, "DRAM")
