"""The kernels in plain torch. They define what the others must compute, and are not for serving."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention, silu

from baton.models.architecture import INT4_GROUP
from baton.specs import BLOCK_TOKENS
from engine.kernels.interface import (
    Batch,
    Draw,
    Forward,
    Heads,
    Int8,
    LatentParts,
    LayerKV,
    Matrix,
    MoEGate,
    Norm,
    Rope,
    Weight,
)


class ReferenceKernels:
    name = "reference"
    kv_format = "rows"
    device, dtype, is_deferred = torch.device("cpu"), torch.float32, False

    def twin(self) -> "ReferenceKernels":
        return self

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return Matrix.of(weight.widened() if isinstance(weight, Int8) else weight, bias)

    pack_gated = pack

    def embed(self, table: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        out = torch.zeros(batch.rows, table.inputs)
        for row, token in enumerate(batch.tokens):
            if token < 0 and batch.features is not None:
                out[row] = batch.features[~token]
            elif 0 <= token - table.first < table.outputs:
                out[row] = table.data[token - table.first].float() * scale
        return out

    def rotations(self, rope: Rope, batch: Batch) -> Tensor:
        angles = torch.tensor(batch.positions).float().outer(rope.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        pairs = zip(x.tensor_split(matrix.stacked, dim=1), _unpacked(matrix), strict=True)
        out = torch.cat([linear(own, weight, matrix.bias) for own, weight in pairs], dim=1) * scale
        return out if residual is None else out + residual

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _gate(self.linear(x, matrix))

    def route(self, x: Tensor, router: MoEGate) -> Tensor:
        rule, logits = router.rule, self.linear(x, router.gate)
        scores = logits.softmax(1) if router.bias is None else logits.sigmoid()
        merits = logits if router.bias is None else scores + router.bias
        if rule.groups > 1:
            grouped = merits.unflatten(1, (rule.groups, -1))
            ranked = grouped.topk(2).values.sum(2).argsort(descending=True)
            grouped[torch.arange(len(x))[:, None], ranked[:, rule.chosen_groups :]] = -torch.inf
        experts = merits.topk(rule.chosen).indices.sort().values
        weights = scores.gather(1, experts)
        if rule.normalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        return torch.cat([experts.float(), weights * rule.scale], dim=1)

    def mix_experts(
        self,
        x: Tensor,
        routes: Tensor,
        gate_up: Matrix,
        down: Matrix,
        residual: Tensor | None = None,
        scale: float = 1,
    ) -> Tensor:
        experts, weights = routes.chunk(2, dim=1)
        out = torch.zeros_like(x) if residual is None else residual.clone()
        held = zip(_unpacked(gate_up), _unpacked(down), strict=True)
        for expert, (first, second) in enumerate(held, gate_up.first):
            rows, slots = torch.where(experts == expert)
            result = linear(_gate(linear(x[rows], first)), second)
            out[rows] += result * weights[rows, slots, None] * scale
        return out

    def store_kv(
        self, qkv: Tensor, rotations: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        # Each is [rows, heads, width].
        queries, keys, values = qkv.unflatten(1, (-1, heads.width)).split(
            [heads.queries, heads.keys, heads.keys], dim=1
        )
        if heads.query_norm:
            queries = self.rms_norm(queries, heads.query_norm)
        if heads.key_norm:
            keys = self.rms_norm(keys, heads.key_norm)
        _store(torch.stack([_rotate(keys, rotations), values], dim=2), kv, batch)
        return _rotate(queries, rotations).flatten(1)

    def store_latent(
        self, parts: LatentParts, rotations: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        assert heads.key_norm
        latent, tail = parts.keys[:, None].tensor_split([heads.latent], dim=2)
        key = torch.cat([self.rms_norm(latent, heads.key_norm), _rotate(tail, rotations)], dim=2)
        _store(key[:, :, None], kv, batch)
        queries, tails = (x.unflatten(1, (heads.queries, -1)) for x in parts[:2])
        return torch.cat([queries, _rotate(tails, rotations)], dim=2).flatten(1)

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        width = heads.latent or heads.width
        out = queries.new_empty(len(queries), heads.queries * width)
        for rows, positions, table in _sequences(batch):
            seen = torch.arange(int(positions[-1]) + 1)
            pages = kv[table[seen // BLOCK_TOKENS], :, :, seen % BLOCK_TOKENS, : heads.width]
            pages = pages.float().permute(2, 1, 0, 3)  # [K|V, heads, tokens, width]
            own = queries[rows].unflatten(1, (-1, heads.width)).transpose(0, 1)
            visible = seen <= positions[:, None]
            mixed = scaled_dot_product_attention(
                own, pages[0], pages[-1, ..., :width], visible, scale=heads.scale, enable_gqa=True
            )
            out[rows] = mixed.transpose(0, 1).flatten(1)
        return out

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        tokens = [_sample(row, draw) for row, draw in zip(logits, draws, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)

    def compile(self, forward: Forward, max_rows: int) -> Forward:
        return forward


def _unpacked(matrix: Matrix) -> tuple[Tensor, ...]:
    """Each matrix of a stack, in float32."""
    weights = matrix.data
    if matrix.scales is not None:
        levels = (weights[:, :, None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
        weights = levels * matrix.scales.float().repeat_interleave(INT4_GROUP, dim=1)
    return weights.float().tensor_split(matrix.stacked)


def _gate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.tensor_split(2, dim=1)
    return silu(gate) * up


def _store(tokens: Tensor, kv: LayerKV, batch: Batch) -> None:
    """Takes [rows, KV head, K|V, width]."""
    tokens = tokens.clamp(torch.finfo(kv.dtype).min, torch.finfo(kv.dtype).max)
    for rows, positions, table in _sequences(batch):
        blocks, slots = table[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
        kv[blocks, :, :, slots, : tokens.shape[3]] = tokens[rows].to(kv.dtype)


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
    if draw.mask is not None:
        ids = torch.arange(len(logits))
        allowed = torch.tensor(list(draw.mask))[ids // 8] >> ids % 8 & 1
        logits = logits.masked_fill(allowed == 0, -torch.inf)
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
