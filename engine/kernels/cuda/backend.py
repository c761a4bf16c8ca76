"""The kernel interface on Triton, cuBLAS and cuDNN. Activations have the weights' type."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from baton.errors import SetupError
from engine.kernels.batch import Batch, BatchShape
from engine.kernels.cuda import cublas, matmul, moe, packing, routing, rowwise, sampling, store
from engine.kernels.cuda.attention import dispatch, paged, softmax
from engine.kernels.cuda.attention.softmax import Output
from engine.kernels.cuda.graphs import Graphs, Recorder, cuda_recorder
from engine.kernels.cuda.launch import Gpu
from engine.kernels.cuda.matmul import Product
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.device import upload
from engine.kernels.interface import (
    ContextGroup,
    Experts,
    Forward,
    Heads,
    Kernels,
    LayerKV,
    Matrix,
    MLAInputs,
    MoEGate,
    Norm,
    Rope,
    SampleParams,
    UpProjections,
    Weight,
)

_MIN_CAPABILITY = 80
_MAX_TRITON_ROWS = 16  # cuBLAS multiplies more tokens faster


class CudaKernels(Kernels):
    """With `deterministic`, a token's results have the same bits in every batch."""

    kv_format = "rows"
    is_async = True

    def __init__(
        self,
        dtype: torch.dtype,
        gpu: Gpu | None = None,
        record: Recorder | None = None,
        *,
        deterministic: bool = False,
    ) -> None:
        self._gpu = gpu = gpu or Gpu.current()
        if 0 < gpu.capability < _MIN_CAPABILITY:
            raise SetupError(f"This GPU is sm_{gpu.capability}, and Baton needs sm_80 or later.")
        self.dtype, self.device, self._record = dtype, gpu.device, record
        self.name = f"cuda/sm_{gpu.capability}" if gpu.capability else "cuda/interpreter"
        self.deterministic = deterministic
        self._device_batch: DeviceBatch | None = None
        self._expandable_heads = 0  # of the forward pass that is being compiled

    def clone(self) -> "CudaKernels":
        return CudaKernels(self.dtype, self._gpu, deterministic=self.deterministic)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return packing.pack(weight, bias, self.dtype, gated=False)

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return packing.pack(weight, bias, self.dtype, gated=True)

    def pack_stack(self, weight: Weight, count: int, *, gated: bool) -> Matrix:
        return packing.pack(weight, None, self.dtype, gated=gated, count=count)

    def embed(self, matrix: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        features = batch.features
        if features is not None:
            features = upload(features, self.device).to(self.dtype)
        return rowwise.embed(self._gpu, matrix, self._stage(batch).tokens, features, scale)

    def rope_cos_sin(self, rope: Rope, batch: Batch) -> Tensor:
        return rowwise.rope_cos_sin(self._gpu, rope, self._stage(batch).positions)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.rms_norm(self._gpu, x, norm)

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        return self._multiply(x, Product(matrix, residual), scale=scale)[0]

    def linear_pair(self, x: Tensor, first: Matrix, second: Matrix) -> tuple[Tensor, Tensor]:
        one, other = self._multiply(x, Product(first), Product(second))
        return one, other

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, Product(matrix))[0]

    def select_experts(self, x: Tensor, gate: MoEGate) -> Tensor:
        return routing.select_experts(self._gpu, x, self._multiply(x, _logits(gate))[0], gate)

    def route_and_gate(self, x: Tensor, gate: MoEGate, shared: Matrix) -> tuple[Tensor, Tensor]:
        logits, gated = self._multiply(x, _logits(gate), Product(shared))
        return routing.select_experts(self._gpu, x, logits, gate), gated

    def fused_moe(
        self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None, scale: float
    ) -> Tensor:
        return moe.fused_moe(self._gpu, x, routes, experts, residual, scale)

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
        self._attend_paged(queries, heads, kv, batch, Output(out))
        return out.flatten(1)

    def attend_partial(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        out = softmax.partial_buffer(queries, heads.queries, heads.latent or heads.width)
        self._attend_paged(queries, heads, kv, batch, Output.within(out))
        return out

    def merge_partials(self, parts: Tensor) -> Tensor:
        return softmax.merge_shards(self._gpu, parts)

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

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> Tensor:
        return sampling.sample(self._gpu, logits, params)

    def compile(self, forward: Forward, max_tokens: int) -> Forward:
        def on_staged(staged: DeviceBatch) -> Tensor:
            self._device_batch = staged
            return forward(staged.batch)

        def prefers_eager(shape: BatchShape) -> bool:
            return dispatch.prefers_eager(shape, expandable_heads)

        record, self._expandable_heads = self._record or cuda_recorder(), 0
        graphs = Graphs(on_staged, max_tokens, self.device, record, prefers_eager)
        expandable_heads = self._expandable_heads  # a target and its draft have their own
        return graphs

    def _multiply(self, x: Tensor, *products: Product, scale: float = 1) -> list[Tensor]:
        if any(product.matrix.scales is not None for product in products):
            raise ValueError("on a GPU, only routed experts may be INT4")
        if self.deterministic or len(x) <= _MAX_TRITON_ROWS:
            return matmul.multiply(self._gpu, x, products, scale, deterministic=self.deterministic)
        return [cublas.multiply(self._gpu, x, product, scale) for product in products]

    def _attend_paged(
        self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch, out: Output
    ) -> None:
        staged, deterministic = self._stage(batch), self.deterministic
        paged.attend(self._gpu, queries, heads, kv, staged, out, deterministic=deterministic)

    @contextmanager
    def _staged(self, part: DeviceBatch) -> Iterator[None]:
        """Lets kernels run on a part of the step's batch."""
        whole, self._device_batch = self._device_batch, part
        yield
        self._device_batch = whole

    def _stage(self, batch: Batch) -> DeviceBatch:
        if self._device_batch is None or self._device_batch.batch is not batch:
            self._device_batch = DeviceBatch(batch, batch.shape.num_tokens, self.device)
        return self._device_batch


def _logits(gate: MoEGate) -> Product:
    """Logits are float32, because two experts' logits would often tie in 16 bits."""
    return Product(gate.matrix, dtype=torch.float32)
