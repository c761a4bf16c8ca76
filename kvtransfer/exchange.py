"""Runs a worker's KV transfers on the event loop: it does the I/O for `Leases` and `Pulls`."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine

from baton.link import Link, dial
from baton.messages import Peer
from kvtransfer.hello import Hello
from kvtransfer.interfaces import Attachments, BlockStore, Requests, StateStore
from kvtransfer.leases import Leases
from kvtransfer.messages import (
    Attachment,
    Close,
    Confirm,
    Confirmed,
    Expired,
    Open,
    Renew,
    ToHolder,
    ToReader,
)
from kvtransfer.pulls import Pulls, Read
from kvtransfer.shards import Shards

logger = logging.getLogger(__name__)

PURPOSE = "Leases"
# GPU reads are larger: each waits a round trip for its confirmation, in which NVLink could move
# hundreds of MB.
_HOST_READ_BYTES, _GPU_READ_BYTES = 64 << 20, 512 << 20


class Exchange:
    """`on_change` is called whenever blocks or requests may have changed, and must call `advance`.

    `on_read(num_blocks, seconds)` is called after each successful read. A checkpoint counts as
    `state_blocks` blocks.
    """

    def __init__(
        self,
        shards: Shards,
        store: BlockStore,
        requests: Requests,
        attachments: Attachments | None,
        *,
        states: StateStore | None = None,
        block_bytes: int,
        state_blocks: int = 0,
        timeout: float,
        on_change: Callable[[], None],
        on_read: Callable[[int, float], None],
    ) -> None:
        self._shards = shards
        self._attachments = attachments
        self._store, self._states, self._state_blocks = store, states, state_blocks
        self._on_change, self._on_read = on_change, on_read
        self.leases: Leases[Link] = Leases(store, requests, timeout, states)
        read_bytes = _GPU_READ_BYTES if shards.is_on_gpu else _HOST_READ_BYTES
        self.pulls = Pulls(store, requests, timeout, max(1, read_bytes // block_bytes), states)
        self.failures = 0
        self._unsent: dict[str, list[ToHolder]] = {}  # messages that await a holder's `Hello`
        self._holders: dict[str, tuple[Link, Hello]] = {}
        self._nodes: dict[str, str] = {}  # the node of each holder, even while connecting
        self._tasks: set[asyncio.Task] = set()

    def pull(self, holder: Peer, lease: Open, attachment: bytes | None) -> None:
        if holder.id not in self._nodes:
            self._unsent[holder.id], self._nodes[holder.id] = [], holder.node
            self._spawn(self._listen_to_holder(holder))
        self.pulls.open(holder.id, lease, time.monotonic(), attachment)

    def waiting_on(self, node: str) -> int:
        """Counts the pulls that wait for blocks that a holder on `node` has yet to compute."""
        holders = self.pulls.awaited_holders(time.monotonic())
        return sum(self._nodes[holder] == node for holder in holders)

    def advance(self, *, stepped: bool = False) -> None:
        """Advances both state machines, then sends their messages and starts their reads."""
        now, pulls = time.monotonic(), self.pulls
        for reader, reply in self.leases.advance(now, stepped=stepped):
            reader.send(reply)
        self._shards.set_serving(len(self.leases) > 0)
        pulls.advance(now)
        for holder, message in pulls.messages:
            if holder in self._holders:
                self._holders[holder][0].send(message)
            elif holder in self._unsent:
                self._unsent[holder].append(message)
        for read in pulls.reads:
            self._spawn(self._read(read))
        for request, reason in pulls.failures:
            logger.warning("Request %s computes what it was to fetch: %s.", request, reason)
        self.failures += len(pulls.failures)
        pulls.messages, pulls.reads, pulls.failures = [], [], []

    async def serve(self, reader: Link) -> None:
        """Acts as the holder for one reader, until the link closes."""
        reader.send(self._shards.hello)
        try:
            async for message in reader.read(ToHolder):
                match message:
                    case Open():
                        self.leases.open(reader, message, time.monotonic())
                    case Renew():
                        self.leases.renew(reader, message.request, time.monotonic())
                    case Confirm():
                        blocks = self.leases.confirm(reader, message)
                        self._spawn(self._confirm(reader, message, blocks))
                    case Close():
                        self.leases.close(reader, message.request)
                self._on_change()
        finally:
            self.leases.close(reader)
            self._on_change()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _listen_to_holder(self, holder: Peer) -> None:
        try:
            async with dial(holder, PURPOSE) as link:
                async for message in link.read(ToReader):
                    if isinstance(message, Hello):
                        self._holders[holder.id] = link, message
                        for queued in self._unsent.pop(holder.id):
                            link.send(queued)
                    elif isinstance(message, Attachment):
                        if self._attachments:
                            self._attachments.attach(message.key, message.data)
                    else:
                        self.pulls.receive(message, time.monotonic())
                        self._on_change()
        finally:
            self._unsent.pop(holder.id, None)
            if connected := self._holders.pop(holder.id, None):
                self._shards.forget(connected[1])
            self.pulls.holder_lost(holder.id)
            del self._nodes[holder.id]
            self._on_change()

    async def _read(self, read: Read) -> None:
        checksums, began = None, time.monotonic()
        if connected := self._holders.get(read.holder):
            hello = (read.is_state and connected[1].states) or connected[1]
            checksums = await self._shards.select(read.is_state).read(
                hello, read.remote, read.local
            )
        if checksums:
            read.seconds = time.monotonic() - began
            self._on_read(self._state_blocks if read.is_state else len(checksums), read.seconds)
        self.pulls.read_ended(read, checksums)
        self._on_change()

    async def _confirm(self, reader: Link, message: Confirm, blocks: list[int] | None) -> None:
        if blocks is None:
            reader.send(Expired(message.request))
            return
        key = message.attachment
        if key and self._attachments and (data := self._attachments.attachment(key)):
            reader.send(Attachment(key, data))
        checksums = await self._shards.select(message.is_state).checksums(blocks)
        reader.send(Confirmed(message.request, checksums))
        ((message.is_state and self._states) or self._store).unpin(blocks)
        self._on_change()

    def _spawn(self, work: Coroutine) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
