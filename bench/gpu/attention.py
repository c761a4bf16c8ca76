"""Times the attention kernels at Llama-8B's and K2.5's shapes, and compares plain torch."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from baton.blocks import BLOCK_TOKENS, blocks_for
from bench.gpu.results import Result
from bench.gpu.timing import Limits, Seconds, device_seconds, normal
from engine.distributed.groups import ProcessGroup
from engine.kernels.batch import Batch
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.interface.attention import Heads, MLAInputs, UpProjections
from engine.kernels.interface.base import Norm

_LAYERS = 4  # layers run round-robin, so that no KV is still in the GPU's L2 cache
_HEAD_DIM = 128  # of an expanded key without its tail, and of a value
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
    shared: bool = False  # the sequences have the same context, but for its last block
    deterministic: bool = False

    @property
    def is_expanded(self) -> bool:
        return bool(self.heads.latent) and self.new > 1 and not self.deterministic

    @property
    def pages(self) -> int:
        return 1 if self.heads.latent else 2

    @property
    def size(self) -> int:
        token = self.heads.keys * self.pages * self.heads.width * self.dtype.itemsize
        return (1 if self.shared else self.sequences) * self.context * token

    @property
    def flops(self) -> float:
        heads, pairs = self.heads, self.sequences * self.new * (self.context - (self.new - 1) / 2)
        if self.is_expanded:
            expanding = self.sequences * self.context * heads.latent * 2 * _HEAD_DIM
            return (
                2
                * heads.queries
                * (pairs * (heads.width - heads.latent + 2 * _HEAD_DIM) + expanding)
            )
        return 2 * pairs * heads.queries * (heads.width + (heads.latent or heads.width))


LOADS = [
    Load("Llama-8B", LLAMA, 128, 2048),
    Load("Llama-8B", LLAMA, 128, 2048, dtype=_FP8),
    Load("Llama-8B", LLAMA, 128, 2048, deterministic=True),
    Load("Llama-8B", LLAMA, 1, 131_072),
    Load("Llama-8B", LLAMA, 32, 32_768, shared=True),
    Load("K2.5 at tp 8", KIMI_TP8, 32, 16_384),
    Load("K2.5 at tp 8", KIMI_TP8, 32, 16_384, dtype=_FP8),
    Load("K2.5 at tp 8", KIMI_TP8, 1, 262_144),
    Load("K2.5 at tp 8", KIMI_TP8, 32, 32_768, shared=True),
    Load("K2.5 at dp 8", KIMI_DP8, 32, 16_384),
    Load("K2.5 at dp 8", KIMI_DP8, 32, 16_384, dtype=_FP8),
    *(
        Load(name, heads, 1, context, new, deterministic=deterministic)
        for name, heads in (("Llama-8B", LLAMA), ("K2.5 at tp 8", KIMI_TP8))
        for context, new in ((8192, 8192), (104_096, 4096))
        for deterministic in (False, True)
    ),
    Load("K2.5 at dp 8", KIMI_DP8, 1, 100_512, 512),
]


def measure(limits: Limits) -> Iterator[Result]:
    for load in LOADS:
        flags = {
            "FP8": load.dtype == _FP8,
            "shared": load.shared,
            "deterministic": load.deterministic,
        }
        name = ", ".join([f"attention of {load.name}", *(flag for flag in flags if flags[flag])])
        name += f": {load.sequences} x {load.new} new tokens of {load.context}"
        # Plain torch has no mask for a cached context that is fast, and shares no prefix.
        has_peer = load.new in (1, load.context) and not any(flags.values())
        peer = ("plain torch on unpaged bfloat16", _time_torch(load)) if has_peer else None
        yield limits.compare(name, time_kernel(load), size=load.size, flops=load.flops, peer=peer)


def time_kernel(load: Load) -> Seconds:
    """An expanded prefill includes its KV write and its up-projections."""
    heads, blocks = load.heads, blocks_for(load.context)
    ops = CudaKernels(torch.bfloat16, deterministic=load.deterministic)
    block = heads.keys, _LAYERS, load.pages, BLOCK_TOKENS, heads.width
    pool = normal(load.sequences * blocks, *block).to(load.dtype)
    tables = torch.randperm(len(pool)).view(-1, blocks).tolist()
    tables = [tables[0][:-1] + table[-1:] for table in tables] if load.shared else tables
    batch = Batch.of(([0] * load.new, load.context - load.new, table) for table in tables)
    rows, alone = batch.num_tokens, ProcessGroup(range(1), 0)
    if load.dtype == _FP8:
        heads = heads._replace(kv_scales=torch.ones(heads.keys, 2, device=ops.device))
    attend = partial(ops.attend_across, alone, normal(rows, heads.queries * heads.width), heads)
    if load.is_expanded:
        tail, count = heads.width - heads.latent, heads.queries
        heads = heads._replace(key_norm=Norm(torch.ones(heads.latent, device=ops.device), 1e-6))
        parts = MLAInputs(
            *(normal(rows, n) for n in (count * _HEAD_DIM, count * tail, heads.width))
        )
        shapes = (count * heads.latent, _HEAD_DIM), (count * _HEAD_DIM, heads.latent)
        up = UpProjections(*(ops.pack_stack(normal(*s) / 20, count, gated=False) for s in shapes))
        attend = partial(ops.mla, alone, parts, up, normal(rows, tail).float(), heads)
    return device_seconds([partial(attend, kv, batch) for kv in pool.unbind(2)])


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
