"""What a model may ask of a device. Every back end is tested against `reference.py`."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self, TypeAlias

import torch
from torch import Tensor

# One layer's view of the pool: [block, KV head, K|V, token, width]. The order of the elements
# inside one [token, width] page is the back end's own, and `Kernels.kv_format` names it.
LayerKV: TypeAlias = Tensor


@dataclass(frozen=True, slots=True)
class Batch:
    """The rows of one step, one per token, as int32 arrays on the host."""

    tokens: "array[int]"
    positions: "array[int]"
    starts: "array[int]"  # sequence i owns rows starts[i] to starts[i + 1]
    tables: "array[int]"  # all block tables, end to end
    table_starts: "array[int]"

    @classmethod
    def of(cls, sequences: Iterable[tuple[Sequence[int], int, Sequence[int]]]) -> Self:
        """Takes each sequence's new tokens, the position of the first, and its block table."""
        batch = cls(array("i"), array("i"), array("i", [0]), array("i"), array("i"))
        for tokens, start, table in sequences:
            batch.tokens.extend(tokens)
            batch.positions.extend(range(start, start + len(tokens)))
            batch.starts.append(len(batch.tokens))
            batch.table_starts.append(len(batch.tables))
            batch.tables.extend(table)
        return batch

    @property
    def rows(self) -> int:
        return len(self.tokens)


Forward: TypeAlias = Callable[[Batch], Tensor]


class Matrix(NamedTuple):
    """Weights in the form that the back end which packed them multiplies fastest."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    dtype: torch.dtype


class Norm(NamedTuple):
    weight: Tensor  # float32
    epsilon: float


class Rope(NamedTuple):
    frequencies: Tensor  # float32, one for each pair of a head's dimensions
    scale: float


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int
    norms: tuple[Norm, Norm] | None = None  # of each query and each key, before rotation


class Draw(NamedTuple):
    """How to sample one row. Tokens tied with the last that a filter keeps are kept too."""

    temperature: float  # 0 takes the most likely token
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    key: int  # 64 bits; with a token's id it fixes that token's noise


class Kernels(Protocol):
    name: str
    kv_format: str

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Takes an [outputs, inputs] matrix, for `linear` and `embed`."""

    def pack_gated(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        """Takes the gate's rows followed by the rows that they gate, for `gated_linear`."""

    def embed(self, table: Matrix, batch: Batch) -> Tensor: ...

    def rotations(self, rope: Rope, batch: Batch) -> Tensor:
        """Each row's cosines, then its sines."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor: ...

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """silu(gate(x)) * up(x)."""

    def store_kv(
        self, qkv: Tensor, rotations: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        """Rotates queries and keys, writes keys and values to the pool, and returns queries."""

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        """Causal attention over what the pool holds, this step's tokens included."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        """May overwrite `logits`."""

    def compile(self, forward: Forward, max_rows: int) -> Forward:
        """A faster `forward`, whose result lasts until its next call.

        `forward` must compute only through these kernels, and the same ones for every batch.
        """
