"""Dense matmuls for many tokens. cuBLAS may split K, so the bits can depend on the batch."""

import torch
from torch import Tensor

from engine.kernels.cuda import rowwise
from engine.kernels.cuda.launch import Gpu
from engine.kernels.cuda.matmul import Product
from engine.kernels.interface.weights import Matrix


def multiply(gpu: Gpu, x: Tensor, product: Product, scale: float) -> Tensor:
    matrix, residual, dtype = product
    weights = matrix.data.T
    if dtype and x.is_cuda and dtype != x.dtype:
        out = torch.mm(x, weights, out_dtype=dtype)
    elif dtype:
        out = x.to(dtype) @ weights.to(dtype)
    elif matrix.stacked > 1:
        out = _batched(x, matrix)
    elif matrix.bias is not None:
        out = torch.addmm(matrix.bias, x, weights)
    elif residual is not None:  # in place, or torch would copy it first
        return residual.addmm_(x, weights, alpha=scale)
    else:
        out = x @ weights
    if matrix.bias is not None and (dtype or matrix.stacked > 1):
        out += matrix.bias
    if product.is_gated:
        return rowwise.silu_and_mul(gpu, out)
    if residual is not None:
        return residual.add_(out, alpha=scale)
    return out if scale == 1 else out.mul_(scale)


def _batched(x: Tensor, matrix: Matrix) -> Tensor:
    """cuBLAS takes the strides as they are, so nothing is copied."""
    rows, count = len(x), matrix.stacked
    out = x.new_empty(rows, count, matrix.outputs)
    left, right = x.view(rows, count, matrix.inputs), matrix.data.unflatten(0, (count, -1))
    torch.bmm(left.transpose(0, 1), right.mT, out=out.transpose(0, 1))
    return out.flatten(1)
