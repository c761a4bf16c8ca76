"""The dense MLP and the MoE layer. Each returns a partial sum, which the caller all-reduces."""

from torch import Tensor

from baton.models.moe import MoEConfig
from engine.distributed.expert_parallel import all_gather_moe, all_to_all_moe
from engine.kernels.interface.matmul import MoEGate
from engine.kernels.interface.weights import Matrix
from engine.models.builder import LayerBuilder
from engine.models.loader.experts import ExpertShard, load_experts


class Mlp:
    def __init__(self, builder: LayerBuilder, size: int) -> None:
        arch, groups = builder.arch, builder.groups
        local = groups.layout.mlp_columns(
            groups.rank, size, builder.weights.is_quantized("down_proj")
        )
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
        names = config.names
        builder = builder.scope(names.module)
        weights, groups, hidden = builder.weights, builder.groups, builder.arch.hidden_size
        self.kernels, self.groups, self.scale = builder.kernels, groups, builder.arch.residual_scale

        def pack_gate(name: str, outputs: int, biased: bool = False) -> Matrix:
            weight = weights.plain(name, outputs, hidden)
            bias = weights.get(f"{name}.bias", outputs) if biased else None
            return self.kernels.pack(weight, bias)

        bias = None
        if config.scoring == "sigmoid":
            bias = weights.get(f"{names.gate}.e_score_correction_bias", config.count)
        self.gate = MoEGate(config, pack_gate(names.gate, config.count, config.gate_bias), bias)
        self.shared = (
            Mlp(builder.scope(names.shared), config.shared_size) if config.shared_size else None
        )
        self.shared_gate = pack_gate(names.shared_gate, 1) if config.shared_gate else None

        layout, rank = groups.layout, groups.rank
        columns = layout.expert_columns(rank, config.size, bool(builder.arch.quantization))
        has_down_bias = rank % layout.expert_tp == 0
        shard = ExpertShard(
            config, hidden, layout.experts(rank, config.count), columns, has_down_bias
        )
        self.experts = load_experts(weights, self.kernels, shard, int8=builder.int8)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self.shared:
            routes, gated = self.kernels.route_and_gate(x, self.gate, self.shared.gate_up)
            if self.shared_gate:  # `down` is linear, so scaling its input scales its output
                gated = self.kernels.sigmoid_gate(gated, self.kernels.linear(x, self.shared_gate))
            residual = self.kernels.linear(gated, self.shared.down, residual, self.scale)
        else:
            routes = self.kernels.select_experts(x, self.gate)  # [tokens, 2 x top_k]
        if self.groups.peers.size == 1:
            return self._fused_moe(x, routes, residual)
        if self.kernels.is_async:
            out = all_gather_moe(self.groups.peers, x, routes, self._fused_moe)
        else:
            out = all_to_all_moe(self.groups, self.gate.config.count, x, routes, self._fused_moe)
        return out if residual is None else out + residual

    def _fused_moe(self, x: Tensor, routes: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernels.fused_moe(x, routes, self.experts, residual, self.scale)
