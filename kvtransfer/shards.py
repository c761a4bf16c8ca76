"""Presents the KV pools of a worker's ranks, its shards, as one pool."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from kvtransfer.hello import Hello
from kvtransfer.stripe import ShardAgent, Stripe
from kvtransfer.tiers.disk import Record, oldest_first
from kvtransfer.tiers.storage import CopyBlocks, OpenTiers

_Key = TypeVar("_Key")


class Shards:
    """Sends each block to the stripe that holds it. Without `dcp`, one stripe holds them all.

    The block or tier slot `id` is in stripe `id % dcp`, at index `id // dcp`.
    `states` presents the state pools in the same way, with a slot for a block. Every rank has its
    heads of every state, so they are one stripe.
    """

    def __init__(self, agents: Sequence[ShardAgent], dcp: int = 1) -> None:
        """`agents` are in rank order."""
        self._stripes, self._dcp = [Stripe(agents[rank::dcp]) for rank in range(dcp)], dcp
        states = [agent.states for agent in agents if agent.states]
        self.states: Shards | None = Shards(states) if states else None
        pools = [stripe.pools for stripe in self._stripes]
        self.hello: Hello = Hello(pools, self.states.hello if self.states else None)
        self.is_on_gpu = agents[0].pool.gpu is not None

    def select(self, is_state: bool) -> "Shards":
        """Returns the shards of the state pool, or those of the block pool."""
        return self.states if is_state and self.states else self

    async def read(
        self, holder: Hello, remote: Sequence[int], local: Sequence[int]
    ) -> list[bytes] | None:
        """Returns the checksums, or None on failure, only once the read can write no more."""
        their_dcp, dcp = len(holder.stripes), self._dcp
        parts = _places((a % their_dcp, b % dcp) for a, b in zip(remote, local, strict=True))
        reads = (
            self._stripes[ours].read(
                holder.stripes[theirs], _indices(remote, at, their_dcp), _indices(local, at, dcp)
            )
            for (theirs, ours), at in parts.items()
        )
        results = [own for own in await asyncio.gather(*reads) if own]
        return _in_order(parts.values(), results) if len(results) == len(parts) else None

    async def checksums(self, blocks: Sequence[int]) -> list[bytes]:
        parts = _places(block % self._dcp for block in blocks)
        sums = (
            self._stripes[rank].checksums(_indices(blocks, at, self._dcp))
            for rank, at in parts.items()
        )
        return _in_order(parts.values(), await asyncio.gather(*sums))

    async def open_tiers(self, config: OpenTiers) -> list[Record] | None:
        """Returns the whole prefixes that are on disk, or None if a shard has no disk tier."""
        dcp = self._dcp
        config = replace(config, host=config.host // dcp, disk=config.disk // dcp, dcp=dcp)
        first = await self._stripes[0].open_tiers(config)
        others = (
            self._stripes[rank].open_tiers(replace(config, number=first.number, dcp_rank=rank))
            for rank in range(1, dcp)
        )
        opened = [first, *await asyncio.gather(*others)]
        if any(own.number is None for own in opened):
            return None
        return oldest_first(
            record._replace(slot=record.slot * dcp + rank)
            for rank, own in enumerate(opened)
            for record in own.records
        )

    async def copy(self, copy: CopyBlocks) -> int:
        """Copies to or from a tier. Returns how many leading blocks were copied."""
        parts = _places(block % self._dcp for block in copy.blocks)
        copies = (self._stripes[rank].copy(self._part(copy, at)) for rank, at in parts.items())
        counts = zip(parts.values(), await asyncio.gather(*copies), strict=True)
        return min((at[count] for at, count in counts if count < len(at)), default=len(copy.blocks))

    def forget(self, holder: Hello) -> None:
        sources = [shard for stripe in holder.stripes for shard in stripe]
        for stripe in self._stripes:
            stripe.forget(sources)
        if self.states and holder.states:
            self.states.forget(holder.states)

    def set_serving(self, serving: bool) -> None:
        """Says whether another worker may be reading."""
        for stripe in self._stripes:
            stripe.set_serving(serving)
        if self.states:
            self.states.set_serving(serving)

    def _part(self, copy: CopyBlocks, places: list[int]) -> CopyBlocks:
        return replace(
            copy,
            blocks=_indices(copy.blocks, places, self._dcp),
            slots=_indices(copy.slots, places, self._dcp),
            hashes=[copy.hashes[place] for place in places],
            parents=[copy.parents[place] for place in places],
        )


def _places(keys: Iterable[_Key]) -> dict[_Key, list[int]]:
    """Returns where each key occurs."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return places


def _indices(ids: Sequence[int], places: list[int], dcp: int) -> list[int]:
    return [ids[place] // dcp for place in places]


def _in_order(places: Iterable[list[int]], results: Iterable[list[bytes]]) -> list[bytes]:
    """Puts the stripes' checksums back into the order of the blocks."""
    by_place: dict[int, bytes] = {}
    for at, own in zip(places, results, strict=True):
        by_place.update(zip(at, own, strict=True))
    return [by_place[place] for place in range(len(by_place))]
