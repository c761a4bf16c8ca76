"""Allocates a rank's KV pool, and gives the models their views of it."""

import torch
from torch import Tensor

from baton.models.layout import Layout
from baton.specs import ModelSpec
from kvtransfer.memory.pool import CpuMemory, Memory


def allocate_pool(
    spec: ModelSpec, layout: Layout, blocks: int, device: torch.device
) -> tuple[Memory, list[Tensor]]:
    """Returns a pool of `blocks` blocks after the null block 0, and a view of each part of them.

    The target's view comes first, then the draft's. Each is [block, KV head, layer, K|V, token,
    width], and contiguous within a block. Every head begins at a multiple of 256 bytes.
    """
    kv = spec.kv.shard(layout)
    memory: Memory
    if device.type == "cuda":
        from kvtransfer.memory.gpu import DeviceMemory  # which needs CuPy

        memory = DeviceMemory(kv, blocks + 1)
    else:
        memory = CpuMemory(kv, blocks + 1)
    data = torch.from_dlpack(memory.blocks).split([part.block_bytes for part in kv.parts], dim=1)
    return memory, [
        own.view(getattr(torch, part.dtype)).unflatten(1, part.block_shape)
        for own, part in zip(data, kv.parts, strict=True)
    ]
