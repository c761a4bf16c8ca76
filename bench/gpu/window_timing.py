"""Times window attention at gpt-oss's and Mistral-7B's shapes."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from baton.blocks import blocks_for
from bench.gpu.results import Result
from bench.gpu.timing import Limits, Seconds, device_seconds, normal
from bench.gpu.windows import GPT_OSS, MISTRAL
from engine.kernels.batch import Batch
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.interface.attention import Heads
from engine.kernels.window_cases import ring_shape

_LAYERS = 4  # layers run round-robin, so that no KV is still in the GPU's L2 cache


class Load(NamedTuple):
    name: str
    heads: Heads
    sequences: int
    new: int = 1


LOADS = [
    Load(name, heads, sequences, new)
    for name, heads in (("gpt-oss", GPT_OSS), ("Mistral-7B", MISTRAL))
    for sequences, new in ((1, 1), (128, 1), (32, 4), (1, 8192))
]


def measure(limits: Limits) -> Iterator[Result]:
    """Every window is full. A time includes RoPE and the write to the ring."""
    for name, heads, sequences, new in LOADS:
        size = sequences * (heads.window + new) * heads.keys * 2 * heads.width * 2
        flops = 4 * sequences * new * heads.window * heads.queries * heads.width
        title = f"window attention of {name}: {sequences} x {new} new tokens"
        yield limits.compare(title, _time_kernel(heads, sequences, new), size=size, flops=flops)


def _time_kernel(heads: Heads, sequences: int, new: int) -> Seconds:
    ops, table = CudaKernels(torch.bfloat16), [0] * blocks_for(heads.window + new)
    batch = Batch.of([([0] * new, heads.window, table)] * sequences)
    for index in range(sequences):
        batch.slots[index] = index
    qkv = normal(batch.num_tokens, (heads.queries + 2 * heads.keys) * heads.width)
    attend = partial(ops.attend_window, qkv, normal(len(qkv), heads.width).float(), heads)
    rings = normal(sequences, heads.keys, _LAYERS, *ring_shape(heads))
    return device_seconds([partial(attend, ring, batch) for ring in rings.unbind(2)])
