"""The shards of a worker that divide the same blocks by KV head, and so copy them together."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol, TypeVar

from msgspec.structs import replace

from kvtransfer.hello import Shard, primary_parts
from kvtransfer.messages import PartChecksums
from kvtransfer.tiers.storage import CopyBlocks, OpenedTiers, OpenTiers

_Result = TypeVar("_Result")
_Checksums = dict[tuple[int, int], list[bytes]]  # each block's, by part and first head


class ShardAgent(Protocol):
    """An `Agent` in this process, or a `RemoteAgent` for one in another."""

    pool: Shard

    @property
    def states(self) -> "ShardAgent | None":
        """The same for the rank's state pool."""

    def read(
        self,
        sources: Sequence[Shard],
        remote: Sequence[int],
        local: Sequence[int],
        parts: Sequence[int],
    ) -> Future[PartChecksums | None]: ...

    def checksums(self, blocks: Sequence[int], parts: Sequence[int]) -> Future[PartChecksums]: ...

    @property
    def open_tiers(self) -> Callable[[OpenTiers], Future[OpenedTiers]]: ...

    @property
    def copy(self) -> Callable[[CopyBlocks], Future[int]]: ...

    def forget(self, sources: Sequence[Shard]) -> None: ...

    def set_serving(self, serving: bool) -> None: ...


class Stripe:
    """The shards with one `dcp` rank. Blocks and slots are indices into their own pools and tiers.

    Each shard holds some KV heads of each part of every block. The first to hold a head is its
    primary, which alone transfers it between workers and keeps it in offload tiers. Other shards
    that hold the same head, as all do with MLA, are secondaries, and read it from the primary
    afterwards. A shard may be a primary for one part and a secondary for another.
    """

    def __init__(self, agents: Sequence[ShardAgent]) -> None:
        """`agents` are in rank order."""
        # Both give the parts for which a shard has that role.
        self._primaries: dict[ShardAgent, list[int]] = {}
        self._secondaries: dict[ShardAgent, list[int]] = {}
        for agent, own in zip(agents, primary_parts([a.pool for a in agents]), strict=True):
            if own:
                self._primaries[agent] = own
            if others := [part for part in range(len(agent.pool.heads)) if part not in own]:
                self._secondaries[agent] = others
        self._serving = False
        self._broadcasts = 0  # in flight, during which primaries must serve reads
        self.pools = [agent.pool for agent in self._primaries]

    async def read(
        self, sources: Sequence[Shard], remote: Sequence[int], local: Sequence[int]
    ) -> list[bytes] | None:
        """Returns the checksums, or None on failure, only once the read can write no more."""
        primaries = self._primaries.items()
        results = await _gather(a.read(sources, remote, local, parts) for a, parts in primaries)
        if len(complete := [own for own in results if own]) < len(results):
            return None
        sums = dict(_labelled(self._primaries, complete))
        return _join(sums) if await self._broadcast(local, sums) else None

    async def open_tiers(self, config: OpenTiers) -> OpenedTiers:
        """Returns the blocks that every primary has on disk. If one has no disk tier, none has."""
        (first, parts), *others = self._primaries.items()
        opened = await _gather([first.open_tiers(replace(config, parts=parts))])
        config = replace(config, number=opened[0].number)
        opened += await _gather(a.open_tiers(replace(config, parts=own)) for a, own in others)
        if any(own.number is None for own in opened):
            return OpenedTiers(None, [])
        held = [{record[:2] for record in own.records} for own in opened[1:]]
        records = [r for r in opened[0].records if all(r[:2] in own for own in held)]
        return OpenedTiers(config.number, records)

    async def copy(self, copy: CopyBlocks) -> int:
        """Copies to or from a tier. Returns how many leading blocks every shard copied."""
        count = min(await _gather(agent.copy(copy) for agent in self._primaries))
        if not (copy.is_load and count and self._secondaries):
            return count
        blocks = copy.blocks[:count]
        return count if await self._broadcast(blocks, await self._checksums(blocks)) else 0

    async def checksums(self, blocks: Sequence[int]) -> list[bytes]:
        return _join(await self._checksums(blocks))

    def forget(self, sources: Sequence[Shard]) -> None:
        for agent in self._primaries:
            agent.forget(sources)

    def set_serving(self, serving: bool) -> None:
        """Says whether another worker may be reading."""
        self._serving = serving
        for agent in self._primaries:
            agent.set_serving(serving or bool(self._secondaries and self._broadcasts))

    async def _checksums(self, blocks: Sequence[int]) -> _Checksums:
        results = await _gather(a.checksums(blocks, parts) for a, parts in self._primaries.items())
        return dict(_labelled(self._primaries, results))

    async def _broadcast(self, blocks: Sequence[int], sums: _Checksums) -> bool:
        self._set_broadcasts(self._broadcasts + 1)
        try:
            pairs = self._secondaries.items()
            results = await _gather(a.read(self.pools, blocks, blocks, parts) for a, parts in pairs)
        finally:
            self._set_broadcasts(self._broadcasts - 1)
        if len(complete := [own for own in results if own]) < len(results):
            return False
        return all(own == sums[heads] for heads, own in _labelled(self._secondaries, complete))

    def _set_broadcasts(self, count: int) -> None:
        self._broadcasts = count
        self.set_serving(self._serving)


async def _gather(futures: Iterable[Future[_Result]]) -> list[_Result]:
    # Shielded, because an agent's thread will set each result whether or not it is still wanted.
    return await asyncio.gather(*(asyncio.shield(asyncio.wrap_future(f)) for f in futures))


def _labelled(
    shards: dict[ShardAgent, list[int]], results: list[PartChecksums]
) -> Iterator[tuple[tuple[int, int], list[bytes]]]:
    """Yields the checksums of each shard's parts, with the part and its first head there."""
    for (agent, parts), result in zip(shards.items(), results, strict=True):
        for part, sums in zip(parts, result, strict=True):
            yield (part, agent.pool.heads[part].start), sums


def _join(sums: _Checksums) -> list[bytes]:
    """Joins each block's checksums by part and then head, an order that no layout changes."""
    return [b"".join(own) for own in zip(*(sums[heads] for heads in sorted(sums)), strict=True)]
