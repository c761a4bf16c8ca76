"""Sparse MLA and its indexer in plain torch."""

from engine.kernels.interface.sparse import SparseKernels
from engine.kernels.reference.attention import ReferenceAttention


class ReferenceSparse(ReferenceAttention, SparseKernels):
    pass
