"""Gated DeltaNet. Ranks divide the key heads, and each key head's value heads go with it."""

from collections.abc import Iterator

import torch
from msgspec.structs import replace
from torch import Tensor

from baton.models.delta import DeltaConfig
from engine.kernels.interface.base import Norm
from engine.kernels.interface.delta import DeltaRule, DeltaState
from engine.kernels.interface.weights import dense, join_rows
from engine.models.builder import LayerBuilder
from engine.models.layers.base import Step
from engine.models.loader.weights import Region, head_range


class GatedDeltaNet:
    def __init__(self, builder: LayerBuilder, input_norm: Norm, index: int) -> None:
        arch, weights, hidden = builder.arch, builder.weights, len(input_norm.weight)
        config = arch.delta
        assert config
        self.kernels, self.tp = builder.kernels, builder.attention_group
        self.layer, self.scale = config.layers.index(index), arch.residual_scale

        key_heads = builder.local_heads(config.key_heads)
        value_heads = head_range(key_heads, config.group)
        channels, regions = sum(config.channels), list(_qkv_regions(config, key_heads))
        values = config.channels[2], head_range(value_heads, config.value_dim)

        qkv = [weights.matrix("in_proj_qkv", channels, hidden, region) for region in regions]
        z = weights.matrix("in_proj_z", values[0], hidden, Region(values[1]))
        self.qkvz_proj = builder.pack(join_rows([*qkv, z]))
        # These few rows are not fused with the others, since checkpoints seldom quantize them.
        gates = [
            dense(weights.matrix(name, config.value_heads, hidden, Region(value_heads)))
            for name in ("in_proj_b", "in_proj_a")
        ]
        self.gates_proj = self.kernels.pack(torch.cat(gates).to(weights.dtype))
        self.out_proj = builder.row_parallel("out_proj", *values, self.tp, bias=False)

        shape = channels, 1, config.conv_width
        conv = torch.cat([weights.get("conv1d.weight", *shape, region=rows) for rows in regions])
        self.rule = DeltaRule(
            replace(config, key_heads=len(key_heads), value_heads=len(value_heads)),
            weights.dtype,
            conv[:, 0].T.float().contiguous(),
            weights.get("A_log", config.value_heads, region=Region(value_heads)).exp(),
            weights.get("dt_bias", config.value_heads, region=Region(value_heads)),
            # Unlike the model's other norms, this one has no offset.
            Norm(weights.get("norm.weight", config.value_dim), arch.norm_epsilon),
        )

    def write_kv(self, x: Tensor, step: Step) -> Tensor:
        """Returns the heads' outputs, which cost little once the state is updated."""
        state = DeltaState.of(step.cache["delta"][:, :, self.layer, 0, 0], self.rule)
        qkvz = self.kernels.linear(x, self.qkvz_proj)
        gates = self.kernels.linear(x, self.gates_proj)
        return self.kernels.gated_delta(qkvz, gates, self.rule, state, step.batch)

    def forward(self, x: Tensor, residual: Tensor, step: Step) -> Tensor:
        out = self.write_kv(x, step)  # [tokens, value_heads x value_dim]
        out = self.kernels.linear(out, self.out_proj, self.tp.on_leader(residual), self.scale)
        return self.tp.all_reduce(out)


def _qkv_regions(config: DeltaConfig, key_heads: range) -> Iterator[Region]:
    """A checkpoint has all heads' q, then their k, then their v, so a rank has three ranges."""
    first = 0
    for size in config.channels:
        own = head_range(key_heads, size // config.key_heads)
        yield Region(range(first + own.start, first + own.stop))
        first += size
