"""Embeddings, linear layers and MoE in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from baton.models.quantization import INT4_GROUP
from engine.kernels.batch import Batch
from engine.kernels.interface.matmul import Experts, MatmulKernels, MoEGate
from engine.kernels.interface.weights import Int8, Matrix, Weight
from engine.kernels.reference.base import ReferenceRows


class ReferenceMatmul(ReferenceRows, MatmulKernels):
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
