"""Loads a rank's shard of each weight matrix, and packs it for the kernels."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from baton.models.architecture import Architecture
from engine.distributed.groups import ParallelGroups, ProcessGroup
from engine.kernels.interface import Kernels
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.base import Norm
from engine.kernels.interface.weights import Int8, Matrix, Weight, join_rows
from engine.models.loader.weights import Region, Weights


@dataclass(frozen=True)
class LayerBuilder:
    arch: Architecture
    weights: Weights
    kernels: Kernels
    groups: ParallelGroups
    int8: bool = False
    fp8_kv: bool = False
    # For a draft model: see `DraftArchitecture.splits_heads` and `Heads.hides_first`.
    splits_heads: bool = True
    hides_first: bool = False

    def __post_init__(self) -> None:
        # A draft model's builder is a copy with another architecture, whose formats then apply.
        weights = replace(self.weights, quantization=self.arch.quantization)
        object.__setattr__(self, "weights", weights)

    def scope(self, name: str) -> Self:
        return replace(self, weights=self.weights.scope(name))

    @property
    def attention_group(self) -> ProcessGroup:
        """The ranks that divide the attention heads."""
        rank = self.groups.rank
        alone = ProcessGroup(range(rank, rank + 1), rank)
        return self.groups.attention if self.splits_heads else alone

    def local_heads(self, count: int) -> range:
        groups = self.groups
        return groups.layout.heads(groups.rank, count) if self.splits_heads else range(count)

    def heads(self, queries: int, keys: int, width: int) -> Heads:
        dcp = self.groups.context
        return Heads(
            queries,
            keys,
            width,
            self.arch.attention_scale,
            dcp=dcp.size,
            dcp_rank=dcp.index,
            hides_first=self.hides_first,
            replicated=not self.splits_heads,
        )

    def norm(self, name: str, width: int, epsilon: float | None = None) -> Norm:
        epsilon = self.arch.norm_epsilon if epsilon is None else epsilon
        return Norm(self.weights.get(f"{name}.weight", width) + self.arch.norm_offset, epsilon)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """MoE gates and vision towers are never quantized, so they call `kernels.pack` directly."""
        return self.kernels.pack(self._quantized(weight), bias)

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self.kernels.pack_gated(self._quantized(weight), bias)

    def column_parallel(
        self, parts: dict[str, tuple[int, range]], inputs: int, bias: bool
    ) -> tuple[Weight, Tensor | None]:
        """Loads and fuses column-parallel matrices. `parts` maps names to (outputs, local rows)."""
        weights, biases = [], []
        for name, (outputs, local) in parts.items():
            weights.append(self.weights.matrix(name, outputs, inputs, Region(local)))
            if bias:
                biases.append(self.weights.get(f"{name}.bias", outputs, region=Region(local)))
        return join_rows(weights), torch.cat(biases) if bias else None

    def row_parallel(
        self, name: str, inputs: int, local: range, group: ProcessGroup, bias: bool
    ) -> Matrix:
        """Loads a row-parallel matrix. `group` all-reduces its output, so one rank has the bias."""
        hidden = self.arch.hidden_size
        weight = self.weights.matrix(name, hidden, inputs, Region(columns=local))
        own_bias = self.weights.get(f"{name}.bias", hidden) if bias and group.is_leader else None
        return self.pack(weight, own_bias)

    def vocab_parallel(self, name: str, tokens: int) -> Matrix:
        """Loads the rank's rows of an embedding or an LM head."""
        local = self.groups.layout.columns(self.groups.rank, tokens)
        load = self.weights.plain if name == "embed_tokens" else self.weights.matrix
        rows = load(name, tokens, self.arch.hidden_size, Region(local))
        return self.pack(rows)._replace(first=local.start)

    def _quantized(self, weight: Weight) -> Weight:
        if not isinstance(weight, Tensor):
            return weight
        return Int8.of(weight) if self.int8 else weight.to(self.weights.dtype)
