"""Attention on the C library."""

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cpu.base import CpuOps, address
from engine.kernels.cpu.cache import CCache
from engine.kernels.cpu.library import COp, Kind
from engine.kernels.cpu.packing import TYPES
from engine.kernels.interface.attention import AttentionKernels, Heads, LayerKV, MLAInputs

_SOFTMAX_FLOATS = 2  # a partial result ends with the softmax's maximum and sum


class CpuAttention(CpuOps, AttentionKernels):
    def store_kv(
        self, qkv: Tensor, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        op = paged_op(Kind.STORE_KV, heads, kv)
        op.cache.cos_sin = address(cos_sin)
        return self._apply(op, heads.queries * heads.width, qkv, batch)

    def store_mla(
        self, parts: MLAInputs, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        op = paged_op(Kind.STORE_MLA, heads, kv)
        op.cache.cos_sin = address(cos_sin)
        op.cache.query_tails, op.cache.keys = address(parts.query_tails), address(parts.keys)
        return self._apply(op, heads.queries * heads.width, parts.queries, batch)

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        width = heads.queries * (heads.latent or heads.width)
        return self._apply(paged_op(Kind.ATTENTION, heads, kv), width, queries, batch)

    def attend_partial(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        width = (heads.latent or heads.width) + _SOFTMAX_FLOATS
        op = paged_op(Kind.PARTIAL_ATTENTION, heads, kv)
        out = self._apply(op, heads.queries * width, queries, batch)
        return out.view(heads.queries, len(queries), width)

    def merge_partials(self, parts: Tensor) -> Tensor:
        dcp, heads, tokens, width = parts.shape
        op = COp(Kind.MERGE_PARTIALS, cache=CCache(heads=heads, dcp=dcp))
        flat = parts.view(tokens, dcp * heads * width)  # only its size matters to `_apply`
        return self._apply(op, heads * (width - _SOFTMAX_FLOATS), flat)


def paged_op(kind: Kind, heads: Heads, kv: LayerKV) -> COp:
    cache = CCache(kv.data_ptr(), *(n * kv.itemsize for n in kv.stride()[:2]))
    cache.page_bytes, cache.type = kv.shape[3] * kv.shape[4] * kv.itemsize, TYPES[kv.dtype]
    cache.heads, cache.kv_heads = heads.queries, heads.keys
    cache.head_dim, cache.latent = heads.width, heads.latent
    cache.dcp, cache.dcp_rank = heads.dcp, heads.dcp_rank
    cache.hides_first = heads.hides_first
    if heads.query_norm:
        cache.query_norm = heads.query_norm.weight.data_ptr()
    if heads.key_norm:
        cache.key_norm = heads.key_norm.weight.data_ptr()
    epsilon = heads.key_norm.epsilon if heads.key_norm else 0
    return COp(kind, scale=heads.scale, epsilon=epsilon, cache=cache)
