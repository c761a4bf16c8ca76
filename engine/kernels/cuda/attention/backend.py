"""Chooses the kernels that write KV and attend to it."""

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda import store
from engine.kernels.cuda.attention import dispatch, paged, softmax, window
from engine.kernels.cuda.attention.softmax import Output
from engine.kernels.cuda.base import CudaOps
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.attention import (
    AttentionKernels,
    ContextGroup,
    Heads,
    LayerKV,
    LayerRing,
    MLAInputs,
    UpProjections,
)


class CudaAttention(CudaOps, AttentionKernels):
    def store_kv(
        self, qkv: Tensor, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        return store.store_kv(self._gpu, qkv, cos_sin, heads, kv, self._stage(batch))

    def store_mla(
        self, parts: MLAInputs, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        return store.store_mla(self._gpu, parts, cos_sin, heads, kv, self._stage(batch))

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        out = queries.new_empty(len(queries), heads.queries, heads.latent or heads.width)
        self._attend_paged(queries, heads, kv, batch, Output(out, sinks=heads.sinks))
        return out.flatten(1)

    def attend_partial(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        out = softmax.partial_buffer(queries, heads.queries, heads.latent or heads.width)
        self._attend_paged(queries, heads, kv, batch, Output.within(out))
        return out

    def merge_partials(self, parts: Tensor, sinks: Tensor | None = None) -> Tensor:
        return softmax.merge_shards(self._gpu, parts, sinks)

    def attend_window(
        self, qkv: Tensor, cos_sin: Tensor, heads: Heads, ring: LayerRing, batch: Batch
    ) -> Tensor:
        queries, fresh = store.prepare_kv(self._gpu, qkv, cos_sin, heads, ring)
        staged, deterministic = self._stage(batch), self.deterministic
        return window.attend(
            self._gpu, queries, fresh, heads, ring, staged, deterministic=deterministic
        )

    def attend_across(
        self, group: ContextGroup, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        attend, staged = super().attend_across, self._stage(batch)
        if heads.latent or self.deterministic or not dispatch.has_prompts(staged, heads, None):
            return attend(group, queries, heads, kv, batch)

        def attend_rest(own: Tensor, rest: DeviceBatch) -> Tensor:
            with self._staged(rest):
                return attend(group, own.flatten(1), heads, kv, rest.batch)

        return dispatch.attend(self._gpu, group, queries, None, heads, kv, staged, attend_rest)

    def mla(
        self,
        group: ContextGroup,
        parts: MLAInputs,
        up: UpProjections,
        cos_sin: Tensor,
        heads: Heads,
        kv: LayerKV,
        batch: Batch,
    ) -> Tensor:
        """Long prompts take the expanded form, which rounds differently from the absorbed one."""
        staged = self._stage(batch)
        if not self.deterministic and dispatch.may_leave_pool(heads):
            self._expandable_heads = heads.queries
        if self.deterministic or not dispatch.has_prompts(staged, heads, up):
            return super().mla(group, parts, up, cos_sin, heads, kv, batch)

        def attend_rest(own: Tensor, rest: DeviceBatch) -> Tensor:
            mains, tails = own.tensor_split([up.w_uk.inputs], dim=2)
            absorbed = self.linear(mains.flatten(1).contiguous(), up.w_uk)
            own = torch.cat([absorbed.unflatten(1, (heads.queries, -1)), tails], dim=2)
            with self._staged(rest):
                latents = self.attend_across(group, own.flatten(1), heads, kv, rest.batch)
            return self.linear(latents, up.w_uv)

        queries = self.store_mla(parts, cos_sin, heads, kv, batch)
        return dispatch.attend(self._gpu, group, queries, up, heads, kv, staged, attend_rest)

    def _attend_paged(
        self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch, out: Output
    ) -> None:
        staged, deterministic = self._stage(batch), self.deterministic
        paged.attend(self._gpu, queries, heads, kv, staged, out, deterministic=deterministic)
