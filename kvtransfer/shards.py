"""A worker's pools as one. Each shard holds some KV heads of every block, perhaps not alone."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Protocol, TypeVar

from msgspec.structs import replace

from kvtransfer.messages import Hello, Shard
from kvtransfer.tiers.disk import Record, oldest_first
from kvtransfer.tiers.storage import Copy, Opened, Opening

_Result = TypeVar("_Result")


class ShardAgent(Protocol):
    """An `Agent`, in this process or another."""

    pool: Shard

    def read(
        self, sources: Sequence[Shard], remote: Sequence[int], local: Sequence[int]
    ) -> Future[list[bytes] | None]: ...

    def checksums(self, blocks: Sequence[int]) -> Future[list[bytes]]: ...

    @property
    def open_tiers(self) -> Callable[[Opening], Future[Opened]]: ...

    @property
    def copy(self) -> Callable[[Copy], Future[int]]: ...

    def forget(self, sources: Sequence[Shard]) -> None: ...

    def set_serving(self, serving: bool) -> None: ...


class Shards:
    """A head crosses between workers once, from and to the first shard that holds it.

    Other shards that hold it, as all do with latent attention, then read it from that one.
    """

    def __init__(self, agents: Sequence[ShardAgent]) -> None:
        self._agents = agents
        firsts = {agent.pool.heads: agent for agent in reversed(agents)}
        self._firsts = sorted(firsts.values(), key=lambda agent: agent.pool.first_head)
        self._copies = [(a, firsts[a.pool.heads]) for a in agents if a not in self._firsts]
        self._serving = False
        self._copying = 0
        self.hello = Hello([agent.pool for agent in self._firsts])

    async def read(
        self, holder: Hello, remote: Sequence[int], local: Sequence[int]
    ) -> list[bytes] | None:
        """Returns only once no more bytes can land: their checksums, or None on failure."""
        results = await _all(agent.read(holder.shards, remote, local) for agent in self._firsts)
        landed = {agent: sums for agent, sums in zip(self._firsts, results, strict=True) if sums}
        is_whole = len(landed) == len(results) and await self._spread(local, landed)
        return _join(landed.values()) if is_whole else None

    async def open_tiers(self, opening: Opening) -> list[Record] | None:
        """Only the first shards have tiers. Gives what all their disks hold, if all have one."""
        first, *others = self._firsts
        opened = await _all([first.open_tiers(opening)])
        opening = replace(opening, number=opened[0].number)
        opened += await _all(agent.open_tiers(opening) for agent in others)
        if any(own.number is None for own in opened):
            return None
        held = [{record[:2] for record in own.records} for own in opened[1:]]
        return oldest_first(r for r in opened[0].records if all(r[:2] in own for own in held))

    async def copy(self, copy: Copy) -> int:
        """To or from a tier. Gives how many of the leading blocks every shard now has there."""
        count = min(await _all(agent.copy(copy) for agent in self._firsts))
        if not (copy.is_load and count and self._copies):
            return count
        sums = await _all(agent.checksums(copy.blocks[:count]) for agent in self._firsts)
        landed = dict(zip(self._firsts, sums, strict=True))
        return count if await self._spread(copy.blocks[:count], landed) else 0

    async def checksums(self, blocks: Sequence[int]) -> list[bytes]:
        return _join(await _all(agent.checksums(blocks) for agent in self._firsts))

    def forget(self, holder: Hello) -> None:
        for agent in self._firsts:
            agent.forget(holder.shards)

    def set_serving(self, serving: bool) -> None:
        """Says whether another worker may be reading."""
        self._serving = serving
        for agent in self._firsts:
            agent.set_serving(serving or bool(self._copies and self._copying))

    async def _spread(self, blocks: Sequence[int], landed: dict[ShardAgent, list[bytes]]) -> bool:
        """Gives the blocks to the shards that are not the first to hold their heads."""
        self._set_copying(self._copying + 1)
        try:
            copied = await _all(
                copy.read([first.pool], blocks, blocks) for copy, first in self._copies
            )
        finally:
            self._set_copying(self._copying - 1)
        return copied == [landed[first] for _, first in self._copies]

    def _set_copying(self, count: int) -> None:
        self._copying = count
        self.set_serving(self._serving)


async def _all(futures: Iterable[Future[_Result]]) -> list[_Result]:
    # Shielded, because an agent's thread will set each result whether or not it is still wanted.
    return await asyncio.gather(*(asyncio.shield(asyncio.wrap_future(f)) for f in futures))


def _join(shards: Iterable[list[bytes]]) -> list[bytes]:
    """Each block's checksums in the order of its heads, which is the same in every layout."""
    return [b"".join(parts) for parts in zip(*shards, strict=True)]
