"""A replica's tensor, data, expert and context parallelism, and what each rank holds under it."""

import math

from msgspec import Struct

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.quantization import COLUMN_UNIT


def part(size: int, index: int, count: int, unit: int = 1) -> range:
    """Splits `size` into `count` near-equal ranges of whole units. Some may be empty."""
    units = size // unit
    return range(units * index // count * unit, units * (index + 1) // count * unit)


def _unit(size: int) -> int:
    return math.gcd(size, COLUMN_UNIT)


class Layout(Struct, frozen=True):
    """A replica is `dp` workers, and each worker has consecutive ranks, called its shards.

    A worker's shards split the vocabulary and the dense MLPs, and `tp` of them split the heads.
    With `ep`, the routed experts are spread over all ranks; without it, over a worker's shards.
    With `dcp` (decode context parallelism), that many consecutive shards with the same KV head
    divide its blocks: entry i of a block table is on the shards whose `rank % dcp` is `i % dcp`.
    """

    tp: int = 1
    dp: int = 1
    ep: int = 1
    dcp: int = 1

    @property
    def ranks(self) -> int:
        return max(self.tp * self.dp, self.ep)

    @property
    def shards(self) -> int:
        return self.ranks // self.dp

    @property
    def lockstep(self) -> bool:
        """Whether the workers hold each other's experts, and so must step together."""
        return self.dp > 1 and self.ep > 1

    def heads(self, rank: int, count: int) -> range:
        """With more ranks than heads, a head is replicated on several ranks."""
        first = rank % self.tp * count // self.tp
        return range(first, first + max(1, count // self.tp))

    def columns(self, rank: int, size: int) -> range:
        """Returns the rank's slice of the vocabulary, or of a dense MLP's intermediate size."""
        return part(size, rank % self.shards, self.shards)

    def mlp_columns(self, rank: int, size: int, quantized: bool) -> range:
        """Like `columns`, but cuts quantized weights between groups if every rank gets one."""
        unit = _unit(size) if quantized and size >= self.shards * COLUMN_UNIT else 1
        return part(size, rank % self.shards, self.shards, unit)

    def experts(self, rank: int, count: int) -> range:
        return part(count, rank * self.ep // self.ranks, self.ep)

    @property
    def expert_tp(self) -> int:
        """How many consecutive ranks divide each routed expert's columns."""
        return self.ranks // self.ep if self.ep > 1 else self.shards

    def expert_columns(self, rank: int, size: int, quantized: bool) -> range:
        return part(size, rank % self.expert_tp, self.expert_tp, _unit(size) if quantized else 1)

    def check(self, shape: Architecture) -> None:
        tp, ep, attention_ranks = self.tp, self.ep, self.tp * self.dp
        if shape.heads % tp:
            raise SetupError(f"tp is {tp}, which does not divide the {shape.heads} attention heads")
        if shape.kv_heads % tp and tp % shape.kv_heads:
            raise SetupError(
                f"tp is {tp}, which must divide the {shape.kv_heads} KV heads or be a multiple"
            )
        self._check_dcp(shape.kv_heads)
        if shape.delta and shape.delta.key_heads % tp:
            count = shape.delta.key_heads
            raise SetupError(f"tp is {tp}, which does not divide the {count} recurrent key heads")
        if ep > 1 and not shape.experts:
            raise SetupError(f"ep is {ep}, but the model has no experts")
        if shape.experts and shape.experts.count % ep:
            raise SetupError(f"ep is {ep}, which does not divide the {shape.experts.count} experts")
        if attention_ranks % ep and ep % attention_ranks:
            raise SetupError(
                f"ep is {ep}, which must divide tp x dp ({attention_ranks}) or be a multiple"
            )

    def _check_dcp(self, kv_heads: int) -> None:
        tp, dcp = self.tp, self.dcp
        if tp % dcp:
            raise SetupError(f"dcp is {dcp}, which does not divide tp ({tp})")
        if (copies := max(1, tp // kv_heads)) % dcp:
            raise SetupError(
                f"dcp is {dcp}, which must divide the number of ranks that hold the same KV head. "
                f"With tp {tp} and {kv_heads} KV heads, that is {copies}"
            )
