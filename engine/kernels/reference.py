"""The kernels in plain torch. They define the other back ends' results, and are not for serving."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from baton.models.architecture import INT4_GROUP
from baton.specs import BLOCK_TOKENS
from engine.kernels.batch import Batch
from engine.kernels.interface import (
    Experts,
    Forward,
    Heads,
    Int8,
    Kernels,
    LayerKV,
    Matrix,
    MLAInputs,
    MoEGate,
    Norm,
    Rope,
    SampleParams,
    Weight,
)

_QUERY_ROWS = 64  # at a time, to bound the memory of their scores


class ReferenceKernels(Kernels):
    name = "reference"
    kv_format = "rows"
    device, dtype, is_async = torch.device("cpu"), torch.float32, False

    def clone(self) -> "ReferenceKernels":
        return self

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return Matrix.of(weight.dequantized() if isinstance(weight, Int8) else weight, bias)

    pack_gated = pack

    def embed(self, matrix: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        out = torch.zeros(batch.num_tokens, matrix.inputs)
        for row, token in enumerate(batch.tokens):
            if token < 0 and batch.features is not None:
                out[row] = batch.features[~token]
            elif 0 <= token - matrix.first < matrix.outputs:
                out[row] = matrix.data[token - matrix.first].float() * scale
        return out

    def rope_cos_sin(self, rope: Rope, batch: Batch) -> Tensor:
        angles = torch.tensor(batch.positions).float().outer(rope.frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        pairs = zip(x.tensor_split(matrix.stacked, dim=1), _dequantized(matrix), strict=True)
        out = torch.cat([linear(part, w, matrix.bias) for part, w in pairs], dim=1) * scale
        return out if residual is None else out + residual

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _silu_and_mul(self.linear(x, matrix))

    def select_experts(self, x: Tensor, gate: MoEGate) -> Tensor:
        config, logits = gate.config, self.linear(x, gate.matrix)
        scores = logits.softmax(1) if gate.bias is None else logits.sigmoid()
        ranking = logits if gate.bias is None else scores + gate.bias
        if config.groups > 1:
            grouped = ranking.unflatten(1, (config.groups, -1))
            ranked = grouped.topk(2).values.sum(2).argsort(descending=True)
            grouped[torch.arange(len(x))[:, None], ranked[:, config.chosen_groups :]] = -torch.inf
        experts = ranking.topk(config.chosen).indices.sort().values
        weights = scores.gather(1, experts)
        if config.normalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        return torch.cat([experts.float(), weights * config.scale], dim=1)

    def fused_moe(
        self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None, scale: float
    ) -> Tensor:
        ids, weights = routes.chunk(2, dim=1)
        out = torch.zeros_like(x) if residual is None else residual.clone()
        local = zip(*map(_dequantized, experts), strict=True)
        for expert, (gate_up, down) in enumerate(local, experts.gate_up.first):
            rows, slots = torch.where(ids == expert)
            result = linear(_silu_and_mul(linear(x[rows], gate_up)), down)
            out[rows] += result * weights[rows, slots, None] * scale
        return out

    def store_kv(
        self, qkv: Tensor, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        # Each is [tokens, heads, width].
        queries, keys, values = qkv.unflatten(1, (-1, heads.width)).split(
            [heads.queries, heads.keys, heads.keys], dim=1
        )
        if heads.query_norm:
            queries = self.rms_norm(queries, heads.query_norm)
        if heads.key_norm:
            keys = self.rms_norm(keys, heads.key_norm)
        _store(torch.stack([_apply_rope(keys, cos_sin), values], dim=2), heads, kv, batch)
        return _apply_rope(queries, cos_sin).flatten(1)

    def store_mla(
        self, parts: MLAInputs, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        assert heads.key_norm
        latent, tail = parts.keys[:, None].tensor_split([heads.latent], dim=2)
        key = torch.cat([self.rms_norm(latent, heads.key_norm), _apply_rope(tail, cos_sin)], dim=2)
        _store(key[:, :, None], heads, kv, batch)
        queries, tails = (x.unflatten(1, (heads.queries, -1)) for x in parts[:2])
        return torch.cat([queries, _apply_rope(tails, cos_sin)], dim=2).flatten(1)

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        return self.merge_partials(self.attend_partial(queries, heads, kv, batch)[None])

    def attend_partial(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        """A head's output is followed by its log-sum-exp."""
        width = heads.latent or heads.width
        out = queries.new_empty(heads.queries, len(queries), width + 1)
        for rows, positions, block_table, _ in _sequences(batch):
            seen = torch.arange(int(positions[-1]) + 1)
            seen = seen[_is_local(seen, heads)]
            blocks = block_table[seen // BLOCK_TOKENS] // heads.dcp
            pages = kv[blocks, :, :, seen % BLOCK_TOKENS, : heads.width].float() * _scales(heads)
            keys, values = pages[:, :, 0], pages[:, :, -1, :width]  # [tokens, KV heads, width]
            for first in range(0, len(positions), _QUERY_ROWS):
                own = slice(rows.start + first, min(rows.start + first + _QUERY_ROWS, rows.stop))
                query = queries[own].unflatten(1, (heads.keys, -1, heads.width))
                scores = torch.einsum("qhgd,khd->hgqk", query, keys) * heads.scale
                asking = positions[first:][:_QUERY_ROWS, None]
                scores.masked_fill_(seen > asking, -torch.inf)
                if heads.hides_first:
                    scores.masked_fill_((seen == 0) & (asking > 0), -torch.inf)
                mixed = torch.einsum("hgqk,khd->hgqd", scores.softmax(3), values)
                lse = scores.logsumexp(3, keepdim=True)
                mixed = mixed.masked_fill(lse == -torch.inf, 0)  # this rank has none of its keys
                out[:, own] = torch.cat([mixed, lse], dim=3).flatten(0, 1)
        return out

    def merge_partials(self, parts: Tensor) -> Tensor:
        mixed, lse = parts.tensor_split([-1], dim=3)
        return (mixed * lse.softmax(0)).sum(0).transpose(0, 1).flatten(1)

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> Tensor:
        tokens = [_sample(row, own) for row, own in zip(logits, params, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)

    def compile(self, forward: Forward, max_tokens: int) -> Forward:
        return forward


def _dequantized(matrix: Matrix) -> tuple[Tensor, ...]:
    """Returns each matrix of a stack, dequantized to float32."""
    weights = matrix.data
    if matrix.scales is not None:
        levels = (weights[:, :, None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
        weights = levels * matrix.scales.float().repeat_interleave(INT4_GROUP, dim=1)
    return weights.float().tensor_split(matrix.stacked)


def _silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.tensor_split(2, dim=1)
    return silu(gate) * up


def _store(tokens: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> None:
    """Writes [tokens, KV head, K|V, width] to the pool."""
    tokens = (tokens / _scales(heads)).clamp(torch.finfo(kv.dtype).min, torch.finfo(kv.dtype).max)
    for rows, positions, block_table, unwritten in _sequences(batch):
        is_written = _is_local(positions, heads) & (positions >= positions[0] + unwritten)
        positions, written = positions[is_written], tokens[rows][is_written]
        blocks, slots = block_table[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS
        kv[blocks // heads.dcp, :, :, slots, : tokens.shape[3]] = written.to(kv.dtype)


def _is_local(positions: Tensor, heads: Heads) -> Tensor:
    return positions // BLOCK_TOKENS % heads.dcp == heads.dcp_rank


def _scales(heads: Heads) -> Tensor | int:
    """`kv_scales`, in a shape that broadcasts to [KV head, K|V, width]."""
    if heads.kv_scales is None:
        return 1
    if heads.latent:
        return heads.kv_scales[:, None, (torch.arange(heads.width) >= heads.latent).long()]
    return heads.kv_scales[:, :, None]


def _sequences(batch: Batch) -> Iterator[tuple[slice, Tensor, Tensor, int]]:
    """Yields each sequence's slice of the batch, positions, block table and unwritten tokens."""
    for index, table_start in enumerate(batch.block_table_starts):
        rows = slice(batch.starts[index], batch.starts[index + 1])
        block_table = torch.tensor(batch.block_tables[table_start:])
        yield rows, torch.tensor(batch.positions[rows]), block_table, batch.unwritten[index]


def _apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _sample(logits: Tensor, params: SampleParams) -> int:
    if params.mask is not None:
        ids = torch.arange(len(logits))
        allowed = torch.tensor(list(params.mask))[ids // 8] >> ids % 8 & 1
        logits = logits.masked_fill(allowed == 0, -torch.inf)
    if params.temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / params.temperature).exp()
    ranked = weights.sort(descending=True).values
    if params.top_k:
        ranked = ranked[ranked >= ranked[: params.top_k][-1]]
    mass = ranked.cumsum(0)
    cutoff = max(float(ranked[mass >= params.top_p * mass[-1]][0]), params.min_p)
    noise = _exponential_noise(params.key, len(logits))
    return int((weights * (weights >= cutoff) / noise).argmax())


def _exponential_noise(key: int, count: int) -> Tensor:
    """Returns an Exp(1) sample for each token id. Dividing by these is the Gumbel-max trick."""
    hashes = _hash32(_hash32(torch.arange(count) ^ key & 0xFFFFFFFF) + (key >> 32))
    return -torch.log1p(-((hashes >> 9).double() + 0.5) / 2**23)


def _hash32(x: Tensor) -> Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16
