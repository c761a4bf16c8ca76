"""The dense MLP and the MoE layer. Each returns a partial sum, which the caller all-reduces."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from baton.models.architecture import MoEConfig
from engine.distributed.expert_parallel import all_gather_moe, all_to_all_moe
from engine.kernels.interface import Experts, Int4, MoEGate, Weight, stack
from engine.models.builder import LayerBuilder
from engine.models.loader.weights import WHOLE, Region, Weights


class Mlp:
    def __init__(self, builder: LayerBuilder, size: int) -> None:
        arch, groups = builder.arch, builder.groups
        local = groups.layout.columns(groups.rank, size)
        parts = {"gate_proj": (size, local), "up_proj": (size, local)}
        self.kernels, self.scale = builder.kernels, arch.residual_scale
        weight, bias = builder.column_parallel(parts, arch.hidden_size, arch.mlp_bias)
        self.gate_up = builder.pack_gated(weight, bias)
        self.down = builder.row_parallel("down_proj", size, local, groups.shards, arch.mlp_bias)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        gated = self.kernels.gated_linear(x, self.gate_up)  # [tokens, this rank's share of size]
        return self.kernels.linear(gated, self.down, residual, self.scale)


class MoE:
    def __init__(self, builder: LayerBuilder, config: MoEConfig) -> None:
        is_granite = builder.arch.family == "granitemoe"
        builder = builder.scope("block_sparse_moe" if is_granite else "mlp")
        weights, groups, hidden = builder.weights, builder.groups, builder.arch.hidden_size
        self.kernels, self.groups, self.scale = builder.kernels, groups, builder.arch.residual_scale

        gate = weights.matrix("router.layer" if is_granite else "gate", config.count, hidden, WHOLE)
        bias = None
        if config.scoring == "sigmoid":
            bias = weights.get("gate.e_score_correction_bias", config.count)
        self.gate = MoEGate(config, self.kernels.pack(gate), bias)
        self.shared = (
            Mlp(builder.scope("shared_experts"), config.shared_size) if config.shared_size else None
        )

        local = groups.layout.experts(groups.rank, config.count)
        columns = groups.layout.expert_columns(groups.rank, config.size, config.int4)
        read = _stacked_experts if is_granite else _separate_experts
        pairs = [
            (builder.pack_gated(gate_up), builder.pack(down))
            for gate_up, down in read(weights, config, hidden, local, columns)
        ]
        stacks = (stack(packed, local.start, config.count) for packed in zip(*pairs, strict=True))
        self.experts = Experts(*stacks)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        routes = self.kernels.select_experts(x, self.gate)  # [tokens, 2 x top_k]
        if self.shared:
            residual = self.shared.forward(x, residual)
        if self.groups.peers.size == 1:
            return self._fused_moe(x, routes, residual)
        if self.kernels.is_async:
            out = all_gather_moe(self.groups.peers, x, routes, self._fused_moe)
        else:
            out = all_to_all_moe(self.groups, self.gate.config.count, x, routes, self._fused_moe)
        return out if residual is None else out + residual

    def _fused_moe(self, x: Tensor, routes: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernels.fused_moe(x, routes, self.experts, residual, self.scale)


def _separate_experts(
    weights: Weights, config: MoEConfig, hidden: int, local: range, columns: range
) -> Iterator[tuple[Weight, Weight]]:
    # The config does not say which layers were left unquantized.
    packed = config.int4 and weights.has("experts.0.gate_proj.weight_packed")
    for index in local:
        expert = weights.scope(f"experts.{index}")
        read = expert.int4 if packed else expert.matrix
        gate = read("gate_proj", config.size, hidden, Region(columns))
        up = read("up_proj", config.size, hidden, Region(columns))
        down = read("down_proj", hidden, config.size, Region(columns=columns))
        yield _fuse(gate, up), down


def _fuse(gate: Any, up: Any) -> Weight:
    if isinstance(gate, Int4):
        return Int4(torch.cat([gate.words, up.words]), torch.cat([gate.scales, up.scales]))
    return torch.cat([gate, up])


def _stacked_experts(
    weights: Weights, config: MoEConfig, hidden: int, local: range, columns: range
) -> Iterator[tuple[Weight, Weight]]:
    """Granite stacks a layer's experts in two tensors, with gate rows before up rows."""
    halves = columns, range(config.size + columns.start, config.size + columns.stop)
    first, second = (config.count, 2 * config.size, hidden), (config.count, hidden, config.size)
    for index in local:
        regions = [Region(rows, matrix=index) for rows in halves]
        gate_up = [weights.get("input_linear.weight", *first, region=r) for r in regions]
        down = weights.get("output_linear.weight", *second, region=Region(None, columns, index))
        yield torch.cat(gate_up), down
