"""The kernel interface that models are written against. `reference` defines its results."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from engine.kernels.interface.base import Forward
from engine.kernels.interface.delta import DeltaKernels
from engine.kernels.interface.sparse import SparseKernels


class SampleParams(NamedTuple):
    """How to sample one token. Tokens that tie with the last one to pass a filter also pass."""

    temperature: float  # 0 takes the most likely token
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    key: int  # a 64-bit seed, hashed with each token id to give that token's noise
    mask: bytes | None = None  # one bit per allowed token, lowest bit first, in 32-bit words


class Kernels(SparseKernels, DeltaKernels, Protocol):
    """Activations are [tokens, width]. A `residual` argument may be overwritten by the result.

    The methods with a body here only combine others. A back end may replace them by faster ones.
    """

    def clone(self) -> "Kernels":
        """Returns a second instance, which another thread may call concurrently."""

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> Tensor:
        """Returns int32 token ids. `logits` is float32 [tokens, vocab], and may be overwritten."""

    def compile(self, forward: Forward, max_tokens: int) -> Forward:
        """Returns a faster `forward`, whose output is valid until its next call.

        `forward` must compute only through these kernels, and call the same ones for every batch.
        """
