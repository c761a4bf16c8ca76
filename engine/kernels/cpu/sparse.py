"""Sparse MLA and its indexer on the C library."""

from engine.kernels.cpu.attention import CpuAttention
from engine.kernels.interface.sparse import SparseKernels


class CpuSparse(CpuAttention, SparseKernels):
    pass
