"""The kernels in plain torch. They define the other back ends' results, and are not for serving."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kernels.interface import Kernels, SampleParams
from engine.kernels.interface.base import Forward
from engine.kernels.reference.delta import ReferenceDelta
from engine.kernels.reference.matmul import ReferenceMatmul
from engine.kernels.reference.sparse import ReferenceSparse


class ReferenceKernels(ReferenceMatmul, ReferenceSparse, ReferenceDelta, Kernels):
    def clone(self) -> "ReferenceKernels":
        return self

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> Tensor:
        tokens = [_sample(row, own) for row, own in zip(logits, params, strict=True)]
        return torch.tensor(tokens, dtype=torch.int32)

    def compile(self, forward: Forward, max_tokens: int) -> Forward:
        return forward


def _sample(logits: Tensor, params: SampleParams) -> int:
    if params.mask is not None:
        ids = torch.arange(len(logits))
        allowed = torch.tensor(list(params.mask))[ids // 8] >> ids % 8 & 1
        logits = logits.masked_fill(allowed == 0, -torch.inf)
    if params.temperature == 0:
        return int(logits.argmax())
    weights = ((logits.double() - logits.max()) / params.temperature).exp()
    ranked = weights.sort(descending=True).values
    if params.top_k:
        ranked = ranked[ranked >= ranked[: params.top_k][-1]]
    mass = ranked.cumsum(0)
    cutoff = max(float(ranked[mass >= params.top_p * mass[-1]][0]), params.min_p)
    noise = _exponential_noise(params.key, len(logits))
    return int((weights * (weights >= cutoff) / noise).argmax())


def _exponential_noise(key: int, count: int) -> Tensor:
    """Returns an Exp(1) sample for each token id. Dividing by these is the Gumbel-max trick."""
    hashes = _hash32(_hash32(torch.arange(count) ^ key & 0xFFFFFFFF) + (key >> 32))
    return -torch.log1p(-((hashes >> 9).double() + 0.5) / 2**23)


def _hash32(x: Tensor) -> Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return x ^ x >> 16
