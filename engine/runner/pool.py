"""Allocates a rank's pools of blocks and of states, and gives the models their views of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton.models.cache import KVSpec
from baton.models.layout import Layout
from baton.specs import ModelSpec
from engine.models.layers.base import Cache
from kvtransfer.memory.pool import CpuMemory, Memory


class Pools(NamedTuple):
    """Each view is contiguous within a block or a slot. Every head begins at a multiple of 256."""

    memory: Memory
    state_memory: Memory | None
    states: Tensor | None  # uint8 [slot, byte]
    target: Cache
    draft: Cache

    def copy_states(self, pairs: Sequence[int]) -> None:
        """Takes each source slot followed by its target."""
        for source, target in zip(pairs[::2], pairs[1::2], strict=True):
            assert self.states is not None
            self.states[target].copy_(self.states[source])


def allocate_pools(
    spec: ModelSpec, layout: Layout, blocks: int, slots: int, device: torch.device
) -> Pools:
    """Each pool also gets an entry 0, which takes the writes of padding."""
    memory = _allocate(spec.kv.shard(layout), blocks + 1, device)
    state_memory = _allocate(spec.state.shard(layout), slots + 1, device) if spec.state else None
    states = torch.from_dlpack(state_memory.blocks) if state_memory else None
    pools = Pools(memory, state_memory, states, {}, {})
    for own in filter(None, (memory, state_memory)):
        parts = own.spec.parts
        data = torch.from_dlpack(own.blocks).split([part.block_bytes for part in parts], dim=1)
        for part, values in zip(parts, data, strict=True):
            view = values.view(getattr(torch, part.dtype)).unflatten(1, part.block_shape)
            (pools.draft if part.draft else pools.target)[part.kind] = view
    return pools


def _allocate(spec: KVSpec, count: int, device: torch.device) -> Memory:
    if device.type == "cuda":
        from kvtransfer.memory.gpu import DeviceMemory  # which needs CuPy

        return DeviceMemory(spec, count)
    return CpuMemory(spec, count)
