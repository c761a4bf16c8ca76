"""What a holder tells a reader of its ranks' pools."""

from collections.abc import Sequence

from msgspec import Struct


class Shard(Struct, frozen=True):
    """Says how to read one rank's KV pool, and which KV heads it holds of each part of a block."""

    agent: bytes  # NIXL's agent metadata
    address: int
    bounds: tuple[tuple[int, int], ...]  # the first head and the end of each part's range
    gpu: int | None = None  # the device index in the pool's own process; None for host memory

    @property
    def heads(self) -> list[range]:
        return [range(*own) for own in self.bounds]


def primary_parts(shards: Sequence[Shard]) -> list[list[int]]:
    """Returns, for each shard of a stripe, the parts whose heads no earlier shard holds."""
    return [
        [
            part
            for part, own in enumerate(shard.bounds)
            if all(earlier.bounds[part] != own for earlier in shards[:index])
        ]
        for index, shard in enumerate(shards)
    ]


class Hello(Struct, tag=True):
    """The holder's first message. It has a stripe for each `dcp` rank.

    Block `id` is in stripe `id % dcp`, at index `id // dcp`. A stripe's shards cover every KV
    head, and a head is read from the first that holds it.
    """

    stripes: list[list[Shard]]
    states: "Hello | None" = None  # the same for the state pool, which has one stripe
