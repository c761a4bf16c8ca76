"""The kernels in plain torch. They define what the others must compute, and are not for serving."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from baton.specs import BLOCK_TOKENS
from engine.kernels.interface import Batch, Draw, Forward, Heads, LayerKV, Matrix, Norm, Rope


class ReferenceKernels:
    name = "reference"
    kv_format = "rows"

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        outputs, inputs = weight.shape
        return Matrix(weight, None if bias is None else bias.float(), inputs, outputs, weight.dtype)

    pack_gated = pack

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        return table.data[batch.tokens.tolist()].float()

    def rotations(self, rope: Rope, batch: Batch) -> Tensor:
        angles = torch.tensor(batch.positions).float().outer(rope.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        out = linear(x, matrix.data.float(), matrix.bias)
        return out if residual is None else out + residual

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        gate, up = self.linear(x, matrix).chunk(2, dim=1)
        return silu(gate) * up

    def store_kv(
        self, qkv: Tensor, rotations: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        # Each is [rows, heads, width].
        queries, keys, values = qkv.unflatten(1, (-1, heads.width)).split(
            [heads.queries, heads.keys, heads.keys], dim=1
        )
        if heads.norms:
            queries, keys = map(self.rms_norm, (queries, keys), heads.norms)
        pairs = torch.stack([_rotate(keys, rotations), values], dim=2).to(kv.dtype)
        for rows, positions, table in _sequences(batch):
            blocks, slots = table[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
            kv[blocks, :, :, slots, : heads.width] = pairs[rows]
        return _rotate(queries, rotations).flatten(1)

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        out = torch.empty_like(queries)
        for rows, positions, table in _sequences(batch):
            seen = torch.arange(int(positions[-1]) + 1)
            pairs = kv[table[seen // BLOCK_TOKENS], :, :, seen % BLOCK_TOKENS, : heads.width]
            keys, values = pairs.float().permute(2, 1, 0, 3)  # each [heads, tokens, width]
            own = queries[rows].unflatten(1, (-1, heads.width)).transpose(0, 1)
            visible = seen <= positions[:, None]
            mixed = scaled_dot_product_attention(own, keys, values, visible, enable_gqa=True)
            out[rows] = mixed.transpose(0, 1).flatten(1)
        return out

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        return [_sample(row, draw) for row, draw in zip(logits, draws, strict=True)]

    def compile(self, forward: Forward, max_rows: int) -> Forward:
        return forward


def _sequences(batch: Batch) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each sequence's rows, their positions, and its block table."""
    for index, table_start in enumerate(batch.table_starts):
        rows = slice(batch.starts[index], batch.starts[index + 1])
        yield rows, torch.tensor(batch.positions[rows]), torch.tensor(batch.tables[table_start:])


def _rotate(x: Tensor, rotations: Tensor) -> Tensor:
    cos, sin = rotations[:, None].chunk(2, dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _sample(logits: Tensor, draw: Draw) -> int:
    if draw.temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / draw.temperature).exp()
    ranked = weights.sort(descending=True).values
    if draw.top_k:
        ranked = ranked[ranked >= ranked[: draw.top_k][-1]]
    mass = ranked.cumsum(0)
    floor = max(float(ranked[mass >= draw.top_p * mass[-1]][0]), draw.min_p)
    return int((weights * (weights >= floor) / _race_times(draw.key, len(logits))).argmax())


def _race_times(key: int, count: int) -> Tensor:
    """An exponentially distributed time for each token id."""
    hashes = _scramble(_scramble(torch.arange(count) ^ key & 0xFFFFFFFF) + (key >> 32))
    return -torch.log1p(-((hashes >> 9).double() + 0.5) / 2**23)


def _scramble(x: Tensor) -> Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16
