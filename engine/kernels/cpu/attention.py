"""Attention on the C library."""

import ctypes
from ctypes import c_int32, c_void_p

import torch
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from engine.kernels.batch import Batch
from engine.kernels.cpu.base import CpuOps, address
from engine.kernels.cpu.cache import CCache
from engine.kernels.cpu.library import COp, Kind
from engine.kernels.cpu.packing import TYPES
from engine.kernels.interface.attention import (
    AttentionKernels,
    Heads,
    LayerKV,
    LayerRing,
    MLAInputs,
)

SOFTMAX_FLOATS = 2  # a partial result ends with the softmax's maximum and sum
_SCRATCH_ROWS = 8  # as in `csrc/window.h`


class _CWindow(ctypes.Structure):
    _fields_ = [("scratch", c_void_p), ("ring_blocks", c_int32)]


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
        width = (heads.latent or heads.width) + SOFTMAX_FLOATS
        op = paged_op(Kind.PARTIAL_ATTENTION, heads, kv)
        out = self._apply(op, heads.queries * width, queries, batch)
        return out.view(heads.queries, len(queries), width)

    def merge_partials(self, parts: Tensor, sinks: Tensor | None = None) -> Tensor:
        dcp, heads, tokens, width = parts.shape
        op = COp(Kind.MERGE_PARTIALS, cache=CCache(heads=heads, dcp=dcp, sinks=address(sinks)))
        flat = parts.view(tokens, dcp * heads * width)  # only its size matters to `_apply`
        return self._apply(op, heads * (width - SOFTMAX_FLOATS), flat)

    def attend_window(
        self, qkv: Tensor, cos_sin: Tensor, heads: Heads, ring: LayerRing, batch: Batch
    ) -> Tensor:
        like = paged_op(Kind.NAMED, heads._replace(dcp=1, dcp_rank=0), ring[:, :, :, :BLOCK_TOKENS])
        like.cache.cos_sin = address(cos_sin)
        block_floats = heads.keys * 2 * like.cache.page_bytes // torch.float32.itemsize
        scratch = (self._recording or torch).empty(len(qkv), block_floats // _SCRATCH_ROWS)
        params = _CWindow(scratch.data_ptr(), ring.shape[3] // BLOCK_TOKENS)

        def run(name: str, x: Tensor, width: int) -> Tensor:
            op = self._named(name, params)
            op.scale, op.epsilon, op.cache = like.scale, like.epsilon, like.cache
            return self._apply(op, width, x, batch)

        queries = run("window_store", qkv, heads.queries * heads.width)
        out = run("window_attend", queries, queries.shape[1])
        run("window_keep", qkv, 0)
        return out


def paged_op(kind: Kind, heads: Heads, kv: LayerKV) -> COp:
    cache = CCache(kv.data_ptr(), *(n * kv.itemsize for n in kv.stride()[:2]))
    cache.page_bytes, cache.type = kv.shape[3] * kv.shape[4] * kv.itemsize, TYPES[kv.dtype]
    cache.heads, cache.kv_heads = heads.queries, heads.keys
    cache.head_dim, cache.latent = heads.width, heads.latent
    cache.dcp, cache.dcp_rank = heads.dcp, heads.dcp_rank
    cache.hides_first, cache.sinks = heads.hides_first, address(heads.sinks)
    cache.rotary_dim, cache.window = heads.turned, heads.window
    if heads.query_norm:
        cache.query_norm = heads.query_norm.weight.data_ptr()
    if heads.key_norm:
        cache.key_norm = heads.key_norm.weight.data_ptr()
    epsilon = heads.key_norm.epsilon if heads.key_norm else 0
    return COp(kind, scale=heads.scale, epsilon=epsilon, cache=cache)
