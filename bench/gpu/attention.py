"""Times the attention kernel at Llama-8B's and K2.5's shapes, and compares plain torch."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from baton.specs import BLOCK_TOKENS, blocks_for
from bench.gpu.results import Result
from bench.gpu.timing import Limits, Seconds, device_seconds, normal
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.interface import Batch, Heads

_LAYERS = 4  # layers run round-robin, so that no KV is still in the GPU's L2 cache
_FP8 = torch.float8_e4m3fn

LLAMA = Heads(32, 8, 128, 128**-0.5)
KIMI_DP8 = Heads(64, 1, 576, 576**-0.5, latent=512)
KIMI_TP8 = KIMI_DP8._replace(queries=8)


class Load(NamedTuple):
    name: str
    heads: Heads
    sequences: int
    context: int  # including the new tokens
    new: int = 1
    dtype: torch.dtype = torch.bfloat16

    @property
    def pages(self) -> int:
        return 1 if self.heads.latent else 2

    @property
    def size(self) -> int:
        token = self.heads.keys * self.pages * self.heads.width * self.dtype.itemsize
        return self.sequences * self.context * token

    @property
    def flops(self) -> float:
        heads, pairs = self.heads, self.sequences * self.new * (self.context - (self.new - 1) / 2)
        return 2 * pairs * heads.queries * (heads.width + (heads.latent or heads.width))


LOADS = [
    Load("Llama-8B", LLAMA, 128, 2048),
    Load("Llama-8B", LLAMA, 1, 131_072),
    Load("Llama-8B, FP8", LLAMA, 128, 2048, dtype=_FP8),
    Load("Llama-8B", LLAMA, 1, 8192, new=8192),
    Load("K2.5 at tp 8", KIMI_TP8, 32, 16_384),
    Load("K2.5 at tp 8", KIMI_TP8, 1, 262_144),
    Load("K2.5 at dp 8", KIMI_DP8, 32, 16_384),
    Load("K2.5 at dp 8, FP8", KIMI_DP8, 32, 16_384, dtype=_FP8),
    Load("K2.5 at tp 8", KIMI_TP8, 1, 8192, new=8192),
]


def measure(limits: Limits) -> Iterator[Result]:
    for load in LOADS:
        phase = "decode" if load.new == 1 else "prefill"
        name = f"{phase} attention kernel, {load.name}, {load.sequences} x {load.context} tokens"
        peer = "plain torch on unpaged bfloat16", _time_torch(load)
        yield limits.compare(name, time_kernel(load), size=load.size, flops=load.flops, peer=peer)


def time_kernel(load: Load) -> Seconds:
    heads, blocks, kernels = load.heads, blocks_for(load.context), CudaKernels(torch.bfloat16)
    block = heads.keys, _LAYERS, load.pages, BLOCK_TOKENS, heads.width
    pool = normal(load.sequences * blocks, *block).to(load.dtype)
    block_tables = torch.randperm(len(pool)).view(-1, blocks).tolist()
    batch = Batch.of(([0] * load.new, load.context - load.new, table) for table in block_tables)
    queries = normal(batch.num_tokens, heads.queries * heads.width)
    attend = partial(kernels.attend, queries, heads, batch=batch)
    return device_seconds([partial(attend, pool[:, :, layer]) for layer in range(_LAYERS)])


def _time_torch(load: Load) -> float:
    heads = load.heads
    queries = normal(load.sequences, heads.queries, load.new, heads.width)
    caches = normal(2, load.pages, load.sequences, heads.keys, load.context, heads.width)
    attend = _mla if heads.latent else _gqa
    return device_seconds([partial(attend, queries, heads, *cache) for cache in caches]).median


def _gqa(queries: Tensor, heads: Heads, keys: Tensor, values: Tensor) -> Tensor:
    is_causal = queries.shape[2] > 1
    return scaled_dot_product_attention(queries, keys, values, is_causal=is_causal, enable_gqa=True)


def _mla(queries: Tensor, heads: Heads, keys: Tensor) -> Tensor:
    """Unfused, because torch's fast fused kernels do not take a head this wide."""
    scores = (queries.flatten(1, 2) * heads.scale) @ keys[:, 0].mT
    if (new := queries.shape[2]) > 1:
        ahead = torch.ones(new, new, dtype=torch.bool, device="cuda").triu(1)
        scores.view(-1, new, new).masked_fill_(ahead, -torch.inf)
    return scores.softmax(-1) @ keys[:, 0, :, : heads.latent]
