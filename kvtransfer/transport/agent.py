"""Drives a rank's NIXL agent from one thread, as NIXL takes no locks and copies inside calls."""

import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from baton.errors import SetupError
from kvtransfer.hello import Shard, primary_parts
from kvtransfer.memory.pool import Memory, Run
from kvtransfer.messages import PartChecksums
from kvtransfer.tiers.storage import LocalTiers
from kvtransfer.transport import efa
from kvtransfer.transport.holders import Holders
from kvtransfer.transport.nixl import start_nixl
from kvtransfer.transport.reporting import TransportReporter

logger = logging.getLogger(__name__)

# NIXL's own progress thread spins a whole core, so this one polls instead. A holder must poll
# too, or its readers hang; it does so slowly even without leases, to let abandoned reads end.
_BUSY_POLL, _IDLE_POLL = 0.001, 1.0  # seconds
# A read between GPUs takes about one `_BUSY_POLL`, so it is polled faster, unless it is late.
_GPU_POLL, _GPU_POLL_SECONDS = 0.0001, 0.25
# LIBFABRIC raises one read's error from whichever call comes next, and cancels nothing. So after
# an error its reads may still write, and they get this long to end. A sound one needs far less.
_SETTLE_SECONDS = 5


@dataclass
class _Read:
    memory: Memory
    pool: Shard
    local: Sequence[int]
    parts: Sequence[int]
    result: Future[PartChecksums | None]
    handles: dict[bytes, Any] = field(default_factory=dict)  # running transfers, by holder
    failed: bool = False
    began_at: float = field(default_factory=time.monotonic)
    settled_at: float = math.inf  # when its LIBFABRIC transfers count as failed


class PoolAgent:
    """Reads into one of a rank's pools, on the thread of the rank's `Agent`, and has its tiers."""

    states: "PoolAgent | None" = None  # if this is the block pool's, and the model has a state

    def __init__(self, agent: "Agent", memory: Memory, heads: Sequence[range]) -> None:
        self._agent, self._memory = agent, memory
        bounds = tuple((own.start, own.stop) for own in heads)
        self.pool = Shard(agent.contact, memory.address, bounds, memory.gpu)
        self.tiers = LocalTiers(memory, heads)
        self.open_tiers, self.copy = self.tiers.open, self.tiers.copy
        self.is_serving = False

    def read(
        self,
        sources: Sequence[Shard],
        remote: Sequence[int],
        local: Sequence[int],
        parts: Sequence[int],
    ) -> Future[PartChecksums | None]:
        """Reads this pool's heads of `parts`, each from the first source that holds it.

        Resolves to the checksums, or None on failure, only once the read can write no more. Every
        CUDA stream then sees the data. Sources must be in the same kind of memory as this pool.
        """
        read = _Read(self._memory, self.pool, local, parts, Future())
        self._agent._jobs.put(lambda: self._agent._start(sources, remote, read))
        return read.result

    def checksums(self, blocks: Sequence[int], parts: Sequence[int]) -> Future[PartChecksums]:
        result: Future[PartChecksums] = Future()
        self._agent._jobs.put(lambda: result.set_result(_checksums(self._memory, blocks, parts)))
        return result

    def forget(self, sources: Sequence[Shard]) -> None:
        agent = self._agent
        agent._jobs.put(lambda: agent._stale_holders.update(source.agent for source in sources))

    def set_serving(self, serving: bool) -> None:
        """Says whether a peer may be reading."""
        if serving != self.is_serving:
            self.is_serving = serving
            self._agent._jobs.put(lambda: None)


class Agent(PoolAgent):
    """A rank's NIXL agent. It acts on the block pool, and its `states` acts on the state pool."""

    def __init__(
        self,
        name: str,
        memory: Memory,
        heads: Sequence[range],
        state_memory: Memory | None = None,
        state_heads: Sequence[range] = (),
    ) -> None:
        """`heads` and `state_heads` are those that each pool holds of each of its parts."""
        memories = [memory, state_memory] if state_memory else [memory]
        self._kind = "DRAM" if memory.gpu is None else "VRAM"
        memory.enter_thread()
        on_gpu = memory.gpu is not None
        self.transports = TransportReporter(name, on_gpu=on_gpu)
        with self.transports.starting():
            self._nixl = start_nixl(name, self.transports.efa_failed, on_gpu=on_gpu)
            self._backends = self._register(memories)
        self._holders = Holders(self._nixl, memories, self._backends)
        self.contact = self._holders.contact
        super().__init__(self, memory, heads)
        self.states = PoolAgent(self, state_memory, state_heads) if state_memory else None
        self._pools = [self, self.states] if self.states else [self]
        self._stale_holders: set[bytes] = set()  # disconnected once no read uses them
        self._reads: list[_Read] = []
        self._polled_at = time.monotonic()
        # CPython's SimpleQueue can block for ever if its time-out passes as it begins to wait.
        self._jobs: queue.Queue[Callable[[], object] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, name="baton-transfer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join(timeout=5)
        for pool in self._pools:
            pool.tiers.close()

    def is_working(self, timeout: float) -> bool:
        return self._thread.is_alive() and time.monotonic() - self._polled_at < timeout + _IDLE_POLL

    def _register(self, memories: Sequence[Memory]) -> list[str]:
        """Returns the back ends that took the pools. Asked together, one's failure is hidden."""
        regions = [(own.address, own.blocks.nbytes, own.gpu or 0, "") for own in memories]
        try:
            self._registration = self._nixl.register_memory(regions, self._kind, ["UCX"])
        except Exception as error:  # NIXL has logged the reason, and its error gives none
            raise SetupError(f"NIXL could not register the KV pool as {self._kind}.") from error
        if efa.BACKEND not in self._nixl.backends:
            return ["UCX"]
        try:
            self._nixl.register_memory(regions, self._kind, [efa.BACKEND])
        except Exception as error:
            self.transports.efa_failed(f"it could not register the pool as {self._kind} ({error})")
            return ["UCX"]
        self.transports.libfabric = efa.transport()
        return ["UCX", efa.BACKEND]

    def _run(self) -> None:
        try:
            self._poll()
        except Exception:  # Ray would put the traceback where no operator looks
            logger.exception("The transfer thread has failed")

    def _poll(self) -> None:
        self._memory.enter_thread()
        while True:
            try:
                if (job := self._jobs.get(timeout=self._poll_interval())) is None:
                    break
                job()
            except queue.Empty:
                pass
            self._progress()
            self._polled_at = time.monotonic()
            self.transports.tick(self._polled_at)
            self._reads = [read for read in self._reads if not self._has_ended(read)]
            in_use = {holder for read in self._reads for holder in read.handles}
            for holder in self._stale_holders - in_use:
                self._stale_holders.remove(holder)
                self._disconnect(holder)
        if not self._reads:
            self._nixl.deregister_memory(self._registration, self._backends)
        self.transports.drain_log()

    def _progress(self) -> None:
        try:
            self._nixl.get_new_notifs()
        except Exception as error:
            if efa.BACKEND not in self._backends:
                raise
            self._begin_settling(error)

    def _begin_settling(self, error: Exception) -> None:
        if reads := [read for read in self._reads if read.settled_at == math.inf]:
            logger.warning("A NIXL read over LIBFABRIC failed: %r", error)
        for read in reads:
            read.settled_at = time.monotonic() + _SETTLE_SECONDS

    def _poll_interval(self) -> float:
        is_reading = self._reads and self._polled_at - self._reads[-1].began_at < _GPU_POLL_SECONDS
        if is_reading and self._kind == "VRAM":
            return _GPU_POLL
        is_busy = self._reads or any(pool.is_serving for pool in self._pools)
        return _BUSY_POLL if is_busy else _IDLE_POLL

    def _start(self, sources: Sequence[Shard], remote: Sequence[int], read: _Read) -> None:
        self._reads.append(read)
        for source, offered in zip(sources, primary_parts(sources), strict=True):
            parts = set(offered).intersection(read.parts)
            if runs := read.memory.runs(source.heads, read.pool.heads, parts):
                self._transfer(source, runs, remote, read)

    def _transfer(self, source: Shard, runs: list[Run], remote: Sequence[int], read: _Read) -> None:
        handle = None
        try:
            holder = self._holders.connect(source.agent)
            ours, theirs = (
                self._nixl.get_xfer_descs(read.memory.extents(*side), self._kind)
                for side in (
                    (read.pool, [(run.ours, run.size) for run in runs], read.local),
                    (source, [(run.theirs, run.size) for run in runs], remote),
                )
            )
            handle = self._nixl.initialize_xfer(
                "READ", ours, theirs, holder.name, b"", [holder.backend]
            )
            self._nixl.transfer(handle)
        except Exception as error:  # NIXL's errors share no other base
            logger.warning("A NIXL read could not start: %r", error)
            self._stale_holders.add(source.agent)
            read.failed = True
            if handle is None or holder.backend != efa.BACKEND:
                self._release(handle)
                return
            self._begin_settling(error)  # a part of it may be under way
        read.handles[source.agent] = handle

    def _has_ended(self, read: _Read) -> bool:
        for holder, handle in list(read.handles.items()):
            if (state := self._state(read, holder, handle)) != "PROC":
                self._release(read.handles.pop(holder))
                read.failed |= state != "DONE"
                if state == "DONE":
                    self.transports.read_from(self._holders.known[holder])
        if not read.handles:
            sums = None if read.failed else _checksums(read.memory, read.local, read.parts)
            read.result.set_result(sums)
        return not read.handles

    def _state(self, read: _Read, holder: bytes, handle: Any) -> str:
        is_libfabric = self._holders.known[holder].backend == efa.BACKEND
        if is_libfabric and self._polled_at > read.settled_at:
            return "ERR"
        try:
            return self._nixl.check_xfer_state(handle)
        except Exception as error:
            self._stale_holders.add(holder)  # the next read connects afresh
            if is_libfabric:
                self._begin_settling(error)
                return "PROC"
            logger.warning("A NIXL read failed: %r", error)
            return "ERR"

    def _release(self, handle: Any) -> None:
        try:
            if handle is not None:
                self._nixl.release_xfer_handle(handle)
        except Exception as error:
            logger.debug("A NIXL handle could not be released: %r", error)

    def _disconnect(self, holder: bytes) -> None:
        if known := self._holders.known.get(holder):
            self.transports.forget(known)
            self._holders.disconnect(holder)


def _checksums(memory: Memory, blocks: Sequence[int], parts: Sequence[int]) -> PartChecksums:
    return [memory.checksums(blocks, part) for part in parts]
