"""Sparse MLA and its indexer on the C library."""

import ctypes
from ctypes import c_int32, c_void_p

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cpu.attention import SOFTMAX_FLOATS, CpuAttention, paged_op
from engine.kernels.cpu.base import address
from engine.kernels.cpu.library import COp, Kind
from engine.kernels.cpu.structs import fields
from engine.kernels.interface.attention import Heads, LayerKV
from engine.kernels.interface.sparse import Indexer, SparseKernels


class CSparse(ctypes.Structure):
    """Mirrors `Sparse` in `csrc/sparse_indexer.h`."""

    _fields_ = [
        *fields(c_void_p, "key_bias head_weights candidates chosen"),
        *fields(c_int32, "top_k rope_dim parts is_partial"),
    ]


class CpuSparse(CpuAttention, SparseKernels):
    """Outputs are allocated as float32, and viewed as the integers that they hold."""

    def store_index(
        self,
        queries: Tensor,
        keys: Tensor,
        cos_sin: Tensor,
        indexer: Indexer,
        pool: LayerKV,
        batch: Batch,
    ) -> Tensor:
        params = CSparse(key_bias=address(indexer.key_bias), rope_dim=cos_sin.shape[1])
        op = self._paged("store_index", params, indexer.heads, pool)
        op.cache.cos_sin, op.cache.keys = address(cos_sin), address(keys)
        return self._apply(op, queries.shape[1], queries, batch)

    def find_candidates(
        self, queries: Tensor, weights: Tensor, indexer: Indexer, pool: LayerKV, batch: Batch
    ) -> Tensor:
        params = CSparse(head_weights=address(weights), top_k=indexer.top_k)
        op = self._paged("find_candidates", params, indexer.heads, pool)
        return self._apply(op, 2 * indexer.top_k, queries, batch).view(torch.int64)[None]

    def keep_best(self, candidates: Tensor, indexer: Indexer, batch: Batch) -> Tensor:
        params = CSparse(candidates=candidates.data_ptr(), top_k=indexer.top_k)
        params.parts = len(candidates)
        op = self._named("keep_best", params)
        op.cache.dcp, op.cache.dcp_rank = indexer.heads.dcp, indexer.heads.dcp_rank
        return self._apply(op, indexer.top_k, batch=batch).view(torch.int32)

    def attend_chosen(self, queries: Tensor, chosen: Tensor, heads: Heads, kv: LayerKV) -> Tensor:
        params = CSparse(chosen=chosen.data_ptr(), top_k=chosen.shape[1])
        op = self._paged("attend_chosen", params, heads, kv)
        return self._apply(op, heads.queries * heads.latent, queries)

    def attend_chosen_partial(
        self, queries: Tensor, chosen: Tensor, heads: Heads, kv: LayerKV
    ) -> Tensor:
        params = CSparse(chosen=chosen.data_ptr(), top_k=chosen.shape[1], is_partial=True)
        op, width = self._paged("attend_chosen", params, heads, kv), heads.latent + SOFTMAX_FLOATS
        out = self._apply(op, heads.queries * width, queries)
        return out.view(heads.queries, len(queries), width)

    def _paged(self, name: str, params: CSparse, heads: Heads, pool: LayerKV) -> COp:
        op, paged = self._named(name, params), paged_op(Kind.NAMED, heads, pool)
        op.cache, op.scale, op.epsilon = paged.cache, paged.scale, paged.epsilon
        return op
