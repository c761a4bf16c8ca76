"""Embeddings, linear layers and MoE in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from baton.models.moe import ClampedSwiglu
from engine.kernels.batch import Batch
from engine.kernels.interface.matmul import Experts, MatmulKernels, MoEGate
from engine.kernels.interface.weights import Matrix, Scaled, Weight, dense
from engine.kernels.reference.base import ReferenceRows


class ReferenceMatmul(ReferenceRows, MatmulKernels):
    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return Matrix.of(weight if isinstance(weight, Scaled) else dense(weight), bias)

    pack_gated = pack

    def embed(self, matrix: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        out = torch.zeros(batch.num_tokens, matrix.inputs)
        for row, token in enumerate(batch.tokens):
            if token < 0 and batch.features is not None:
                out[row] = batch.features[~token]
            elif 0 <= token - matrix.first < matrix.outputs:
                out[row] = matrix.data[token - matrix.first].float() * scale
        return out

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        pairs = zip(x.tensor_split(matrix.stacked, dim=1), _dequantized(matrix), strict=True)
        out = torch.cat([linear(part, *own) for part, own in pairs], dim=1) * scale
        return out if residual is None else out + residual

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _activation(self.linear(x, matrix))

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
        local = zip(_dequantized(experts.gate_up), _dequantized(experts.down), strict=True)
        for expert, (gate_up, down) in enumerate(local, experts.gate_up.first):
            rows, slots = torch.where(ids == expert)
            result = linear(_activation(linear(x[rows], *gate_up), experts.swiglu), *down)
            out[rows] += result * weights[rows, slots, None] * scale
        return out


def _dequantized(matrix: Matrix) -> list[tuple[Tensor, Tensor | None]]:
    """Returns each matrix of a stack in float32, with its bias."""
    weights, count = matrix.data, matrix.stacked
    if matrix.format and matrix.scales is not None:
        extras = matrix.zeros, matrix.row_scales
        weights = dense(Scaled(matrix.format, matrix.group, weights, matrix.scales, *extras))
    biases = [None] * count if matrix.bias is None else matrix.bias.tensor_split(count)
    return list(zip(weights.float().tensor_split(count), biases, strict=True))


def _activation(gate_up: Tensor, clamped: ClampedSwiglu | None = None) -> Tensor:
    gate, up = gate_up.tensor_split(2, dim=1)
    if clamped is None:
        return silu(gate) * up
    gate, up = gate.clamp(max=clamped.limit), up.clamp(-clamped.limit, clamped.limit)
    return gate * (clamped.alpha * gate).sigmoid() * (up + 1)
