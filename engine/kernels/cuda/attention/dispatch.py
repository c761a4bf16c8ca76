"""Divides a step's sequences between paged and unpaged attention, and runs both."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

from baton.rates import LONG_SPAN_TOKENS
from engine.kernels.batch import BatchShape
from engine.kernels.cuda.attention import unpaged
from engine.kernels.cuda.launch import Gpu
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.attention import ContextGroup, Heads, LayerKV, UpProjections

# With fewer new tokens, copying or expanding the context costs more than it saves.
MIN_TOKENS_MLA, MIN_TOKENS_GQA = LONG_SPAN_TOKENS, 1024
# Query-key pairs x heads at which expanding saves more than a CUDA graph does.
_MIN_EAGER_WORK = 40_000_000

# Takes [tokens, heads, width] queries and their batch. Returns [tokens, heads x value width].
Paged: TypeAlias = Callable[[Tensor, DeviceBatch], Tensor]


def may_leave_pool(heads: Heads) -> bool:
    """Unpaged attention has only the causal mask, and divides the heads between `dcp` ranks."""
    return not heads.hides_first and not (heads.replicated and heads.dcp > 1)


def has_prompts(batch: DeviceBatch, heads: Heads, up: UpProjections | None) -> bool:
    """Whether any sequence should take the unpaged path."""
    if batch.fixed or not may_leave_pool(heads) or not unpaged.supports(heads, up):
        return False
    return bool(batch.split(MIN_TOKENS_MLA if up else MIN_TOKENS_GQA)[0])


def prefers_eager(shape: BatchShape, mla_heads: int) -> bool:
    is_long = shape.max_query_len >= MIN_TOKENS_MLA
    return is_long and shape.max_pairs * mla_heads >= _MIN_EAGER_WORK


def attend(
    gpu: Gpu,
    group: ContextGroup,
    queries: Tensor,
    up: UpProjections | None,
    heads: Heads,
    kv: LayerKV,
    batch: DeviceBatch,
    paged: Paged,
) -> Tensor:
    """For a batch that `has_prompts`. MLA's queries are not absorbed."""
    queries = queries.unflatten(1, (heads.queries, -1))
    out = queries.new_empty(*queries.shape[:2], unpaged.widths_of(heads, up)[2])
    unpaged.attend(gpu, group, queries, up, heads, kv, batch, out)
    out = out.flatten(1)
    if rest := batch.split(MIN_TOKENS_MLA if up else MIN_TOKENS_GQA)[1]:
        out.index_copy_(0, rest.rows, paged(queries[rest.rows], rest.batch))
    if batch.batch.num_tokens < batch.rows:
        out[batch.batch.num_tokens :] = 0
    return out
