"""Sparse MLA and its indexer on Triton."""

from engine.kernels.cuda.attention.backend import CudaAttention
from engine.kernels.interface.sparse import SparseKernels


class CudaSparse(CudaAttention, SparseKernels):
    pass
