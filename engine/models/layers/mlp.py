"""The dense MLP and the mixture of experts. Each gives this rank's part of a sum over shards."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from baton.models.architecture import MoEConfig
from engine.distributed.expert_parallel import broadcast, dispatch
from engine.kernels.interface import Int4, MoEGate, Weight, stack
from engine.models.builder import LayerBuilder
from engine.models.loader.weights import Region, Weights


class Mlp:
    def __init__(self, builder: LayerBuilder, size: int) -> None:
        shape, groups = builder.shape, builder.groups
        own = groups.layout.columns(groups.rank, size)
        parts = {"gate_proj": (size, own), "up_proj": (size, own)}
        self.ops, self.scale = builder.kernels, shape.residual_scale
        self.gate_up = builder.pack_gated(*builder.rows(parts, shape.hidden_size, shape.mlp_bias))
        self.down = builder.output("down_proj", size, own, groups.shards, shape.mlp_bias)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        gated = self.ops.gated_linear(x, self.gate_up)
        return self.ops.linear(gated, self.down, residual, self.scale)


class MoE:
    def __init__(self, builder: LayerBuilder, rule: MoEConfig) -> None:
        is_granite = builder.shape.family == "granitemoe"
        builder = builder.under("block_sparse_moe" if is_granite else "mlp")
        ops, weights, groups, hidden = (
            builder.kernels,
            builder.weights,
            builder.groups,
            builder.shape.hidden_size,
        )
        self.ops, self.groups, self.scale = ops, groups, builder.shape.residual_scale

        gate = weights.get(
            "router.layer.weight" if is_granite else "gate.weight", rule.count, hidden
        )
        bias = None
        if rule.scoring == "sigmoid":
            bias = weights.get("gate.e_score_correction_bias", rule.count)
        self.router = MoEGate(rule, ops.pack(gate), bias)
        self.shared = (
            Mlp(builder.under("shared_experts"), rule.shared_size) if rule.shared_size else None
        )

        own = groups.layout.experts(groups.rank, rule.count)
        columns = groups.layout.expert_columns(groups.rank, rule.size, rule.int4)
        read = _stacked_experts if is_granite else _separate_experts
        pairs = [
            (builder.pack_gated(gate_up), builder.pack(down))
            for gate_up, down in read(weights, rule, hidden, own, columns)
        ]
        self.gate_up, self.down = (
            stack(matrices, own.start, rule.count) for matrices in zip(*pairs, strict=True)
        )

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        routes = self.ops.route(x, self.router)
        if self.shared:
            residual = self.shared.forward(x, residual)
        if self.groups.peers.size == 1:
            return self._mix(x, routes, residual)
        if self.ops.is_deferred:
            mixed = broadcast(self.groups.peers, x, routes, self._mix)
        else:
            mixed = dispatch(self.groups, self.router.rule.count, x, routes, self._mix)
        return mixed if residual is None else mixed + residual

    def _mix(self, x: Tensor, routes: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.ops.mix_experts(x, routes, self.gate_up, self.down, residual, self.scale)


def _separate_experts(
    weights: Weights, rule: MoEConfig, hidden: int, own: range, columns: range
) -> Iterator[tuple[Weight, Weight]]:
    # The config does not say which layers were left unquantized.
    packed = rule.int4 and weights.has("experts.0.gate_proj.weight_packed")
    for index in own:
        expert = weights.under(f"experts.{index}")
        read = expert.int4 if packed else expert.matrix
        gate = read("gate_proj", rule.size, hidden, Region(columns))
        up = read("up_proj", rule.size, hidden, Region(columns))
        down = read("down_proj", hidden, rule.size, Region(columns=columns))
        yield _join(gate, up), down


def _join(gate: Any, up: Any) -> Weight:
    if isinstance(gate, Int4):
        return Int4(torch.cat([gate.words, up.words]), torch.cat([gate.scales, up.scales]))
    return torch.cat([gate, up])


def _stacked_experts(
    weights: Weights, rule: MoEConfig, hidden: int, own: range, columns: range
) -> Iterator[tuple[Weight, Weight]]:
    """Granite keeps a layer's experts in two tensors, with each one's gate above its `up`."""
    halves = columns, range(rule.size + columns.start, rule.size + columns.stop)
    first, second = (rule.count, 2 * rule.size, hidden), (rule.count, hidden, rule.size)
    for index in own:
        regions = [Region(rows, matrix=index) for rows in halves]
        gate_up = [weights.get("input_linear.weight", *first, region=r) for r in regions]
        down = weights.get("output_linear.weight", *second, region=Region(None, columns, index))
        yield torch.cat(gate_up), down
