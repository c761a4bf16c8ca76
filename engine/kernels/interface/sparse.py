"""The kernels of sparse MLA and its indexer."""

from typing import Protocol

from engine.kernels.interface.attention import AttentionKernels


class SparseKernels(AttentionKernels, Protocol):
    pass
