"""What a model may ask of a device. Every back end is tested against `reference.py`."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import sub
from typing import NamedTuple, Protocol, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import pad

from baton.models.architecture import INT8_GROUP, MoEConfig

# One layer's view of the pool: [block, KV head, K|V, token, width]. The order of the elements
# inside one [token, width] page is the back end's own, and `Kernels.kv_format` names it.
LayerKV: TypeAlias = Tensor


class Extent(NamedTuple):
    """All that deferred kernels go by in choosing how to run a batch."""

    rows: int
    longest: int  # the most rows of one sequence
    blocks: int  # in all tables
    has_images: int


@dataclass(frozen=True, slots=True)
class Batch:
    """The rows of one step, one per token, as int32 arrays on the host."""

    tokens: "array[int]"
    positions: "array[int]"
    starts: "array[int]"  # sequence i owns rows starts[i] to starts[i + 1]
    tables: "array[int]"  # all block tables, end to end
    table_starts: "array[int]"
    features: Tensor | None = None  # rows of images; the token ~i stands for row i
    # Only for deferred kernels: rows whose tokens are still on the device, and those tokens.
    carried: tuple[Tensor, Tensor] | None = None
    # The largest among workers that share experts: all must pad alike, and replay the same graph.
    agreed: Extent | None = None

    @classmethod
    def of(
        cls,
        sequences: Iterable[tuple[Sequence[int], int, Sequence[int]]],
        features: Tensor | None = None,
    ) -> Self:
        """Takes each sequence's new tokens, the position of the first, and its block table."""
        batch = cls(array("i"), array("i"), array("i", [0]), array("i"), array("i"), features)
        for tokens, start, table in sequences:
            batch.tokens.extend(tokens)
            batch.positions.extend(range(start, start + len(tokens)))
            batch.starts.append(len(batch.tokens))
            batch.table_starts.append(len(batch.tables))
            batch.tables.extend(table)
        return batch

    @property
    def arrays(self) -> "tuple[array[int], ...]":
        return self.tokens, self.positions, self.starts, self.tables, self.table_starts

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def extent(self) -> Extent:
        """The same on all of a worker's shards, though only the first has `features`."""
        if self.agreed:
            return self.agreed
        longest = max(map(sub, self.starts[1:], self.starts), default=0)
        return Extent(self.rows, longest, len(self.tables), min(self.tokens, default=0) < 0)


Forward: TypeAlias = Callable[[Batch], Tensor]


class Int4(NamedTuple):
    """An [outputs, inputs] matrix as compressed-tensors stores it."""

    words: Tensor  # int32: eight columns each, lowest nibble first, offset by 8
    scales: Tensor  # one for each 32 columns


class Int8(NamedTuple):
    """An [outputs, inputs] matrix that was rounded as it loaded. Only CPUs take it."""

    values: Tensor
    scales: Tensor  # float32, one for each 64 columns, and one for any that are left

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        """Some rows at a time, since rounding makes several copies in float32."""
        parts = [cls._rounded(rows) for rows in weight.split(1024)]
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    @classmethod
    def _rounded(cls, weight: Tensor) -> Self:
        inputs = weight.shape[1]
        padded = pad(weight.float(), (0, -inputs % INT8_GROUP))
        groups = padded.unflatten(1, (padded.shape[1] // INT8_GROUP, INT8_GROUP))
        scales = (groups.abs().amax(2) / 127).clamp(min=1e-30)
        values = (groups / scales[:, :, None]).round_().to(torch.int8)
        return cls(values.flatten(1)[:, :inputs], scales)

    def widened(self) -> Tensor:
        scales = self.scales.repeat_interleave(INT8_GROUP, dim=1)
        return self.values * scales[:, : self.values.shape[1]]


Weight: TypeAlias = Tensor | Int4 | Int8


class Matrix(NamedTuple):
    """Weights in the form that the back end which packed them multiplies fastest."""

    data: Tensor
    bias: Tensor | None
    inputs: int
    outputs: int
    dtype: torch.dtype  # for INT4, that of `scales`
    scales: Tensor | None = None
    stacked: int = 1  # matrices of this shape, end to end: one for each head or expert
    first: int = 0  # which token or expert it begins with, where ranks divide them
    among: int = 0  # how many experts there are on all ranks

    @classmethod
    def of(cls, weight: Weight, bias: Tensor | None = None) -> Self:
        """The weights as they are, for a back end to rearrange."""
        if isinstance(weight, Int4):
            outputs, words = weight.words.shape
            return cls(weight.words, bias, 8 * words, outputs, weight.scales.dtype, weight.scales)
        if isinstance(weight, Int8):
            return cls.of(weight.values, bias)._replace(scales=weight.scales)
        return cls(weight, bias, weight.shape[1], weight.shape[0], weight.dtype)


def stack(matrices: Sequence[Matrix], first: int = 0, among: int = 0) -> Matrix:
    """Joins packed matrices that have one shape and no bias."""
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    return matrices[0]._replace(
        data=torch.cat([matrix.data for matrix in matrices]),
        scales=torch.cat(scales) if scales else None,
        stacked=len(matrices),
        first=first,
        among=among,
    )


class MoEGate(NamedTuple):
    rule: MoEConfig
    gate: Matrix
    bias: Tensor | None  # float32; sigmoid scoring has one, and softmax has none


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
    scale: float
    query_norm: Norm | None = None  # both come before rotation, and have one epsilon
    key_norm: Norm | None = None
    latent: int = 0  # if not 0, there is one key, and this much of its start is the value too


class LatentParts(NamedTuple):
    """Each query and the one key are a latent part, then a tail that is to be rotated."""

    queries: Tensor  # [rows, heads x latent]
    query_tails: Tensor  # [rows, heads x (width - latent)]
    keys: Tensor  # [rows, width]


class Draw(NamedTuple):
    """How to sample one row. Tokens tied with the last that a filter keeps are kept too."""

    temperature: float  # 0 takes the most likely token
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    key: int  # 64 bits; with a token's id it fixes that token's noise
    mask: bytes | None = None  # a bit for each token that is allowed, lowest first, in 32-bit words


class Kernels(Protocol):
    name: str
    kv_format: str
    device: torch.device
    dtype: torch.dtype  # of activations
    is_deferred: bool  # calls only queue their work, and `compile` can take collectives too

    def twin(self) -> "Kernels":
        """The same kernels, for another thread to call meanwhile."""

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Takes an [outputs, inputs] matrix, for `linear` and `embed`."""

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Takes the gate's rows followed by the rows that they gate, for `gated_linear`."""

    def embed(self, table: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        """Zeros for a token that the table lacks, or for an image's rows without `features`."""

    def rotations(self, rope: Rope, batch: Batch) -> Tensor:
        """Each row's cosines, then its sines."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """residual + scale * matrix(x), perhaps in the residual's place.

        In a stack, each matrix takes its own stretch of a row.
        """

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        """silu(gate(x)) * up(x)."""

    def route(self, x: Tensor, router: MoEGate) -> Tensor:
        """For each row, its chosen experts in rising order and then their weights, as floats.

        A row of zeros, which no expert would change, may choose -1 for each.
        """

    def mix_experts(
        self,
        x: Tensor,
        routes: Tensor,
        gate_up: Matrix,
        down: Matrix,
        residual: Tensor | None = None,
        scale: float = 1,
    ) -> Tensor:
        """residual + scale * the weighted sum of those chosen experts that the stacks hold."""

    def store_kv(
        self, qkv: Tensor, rotations: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        """Rotates queries and keys, writes keys and values to the pool, and returns queries."""

    def store_latent(
        self, parts: LatentParts, rotations: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        """Rotates the tails, norms and stores the key, and returns whole queries."""

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        """Causal attention over what the pool holds, this step's tokens included."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """Gives int32 tokens. May overwrite `logits`, which are float32."""

    def compile(self, forward: Forward, max_rows: int) -> Forward:
        """A faster `forward`, whose result lasts until its next call.

        `forward` must compute only through these kernels, and the same ones for every batch.
        """
