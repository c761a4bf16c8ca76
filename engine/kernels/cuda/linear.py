"""Chooses the kernels for embeddings, linear layers and MoE."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda import cublas, matmul, moe, packing, routing, rowwise, scaled
from engine.kernels.cuda.base import CudaOps
from engine.kernels.cuda.matmul import Product
from engine.kernels.device import upload
from engine.kernels.interface.matmul import Experts, MatmulKernels, MoEGate
from engine.kernels.interface.weights import Matrix, Weight

_MAX_TRITON_ROWS = 16  # cuBLAS multiplies more tokens faster


class CudaMatmul(CudaOps, MatmulKernels):
    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return packing.pack(weight, bias, self.dtype, gated=False)

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return packing.pack(weight, bias, self.dtype, gated=True)

    def pack_stack(
        self, weight: Weight, count: int, *, gated: bool, bias: Tensor | None = None
    ) -> Matrix:
        return packing.pack(weight, bias, self.dtype, gated=gated, count=count)

    def embed(self, matrix: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        features = batch.features
        if features is not None:
            features = upload(features, self.device).to(self.dtype)
        return rowwise.embed(self._gpu, matrix, self._stage(batch).tokens, features, scale)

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

    def _multiply(self, x: Tensor, *products: Product, scale: float = 1) -> list[Tensor]:
        if any(product.matrix.format for product in products):
            return [self._multiply_one(x, product, scale) for product in products]
        return self._multiply_plain(x, products, scale)

    def _multiply_one(self, x: Tensor, product: Product, scale: float) -> Tensor:
        gpu, matrix = self._gpu, product.matrix
        if matrix.format and not scaled.prefers_widened(gpu, len(x), product):
            return scaled.multiply(gpu, x, product, scale, deterministic=self.deterministic)
        if matrix.format:
            matrix = scaled.widened(gpu, matrix, keeps_row_scales=self.deterministic)
        return self._multiply_plain(x, [product._replace(matrix=matrix)], scale)[0]

    def _multiply_plain(self, x: Tensor, products: Sequence[Product], scale: float) -> list[Tensor]:
        if self.deterministic or len(x) <= _MAX_TRITON_ROWS:
            return matmul.multiply(self._gpu, x, products, scale, deterministic=self.deterministic)
        return [cublas.multiply(self._gpu, x, product, scale) for product in products]


def _logits(gate: MoEGate) -> Product:
    """Logits are float32, because two experts' logits would often tie in 16 bits."""
    return Product(gate.matrix, dtype=torch.float32)
