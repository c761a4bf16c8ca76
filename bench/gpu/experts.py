"""Times one rank's routed K2.5 experts, and compares plain torch on bfloat16 weights."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from baton.models.quantization import INT4_GROUP
from bench.gpu.results import Result
from bench.gpu.timing import Limits, Seconds, device_seconds, normal, wall_seconds
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.interface.matmul import Experts
from engine.kernels.interface.weights import Int4, Weight, stack

_HIDDEN, _EXPERTS, _TOP_K = 7168, 384, 8


class Share(NamedTuple):
    """The experts that one rank holds, and how many columns of each."""

    name: str
    experts: int
    columns: int
    packed: bool = True

    @property
    def weights(self) -> int:
        """The number of weights in one expert."""
        return 3 * _HIDDEN * self.columns


EP8, TP8 = Share("INT4 experts at ep 8", 48, 2048), Share("INT4 experts at tp 8", 384, 256)
BF16 = Share("bfloat16 experts at ep 8", 48, 2048, packed=False)
# Token counts. With ep, they include the tokens of all eight ranks.
LOADS = {EP8: (32, 256, 8192), TP8: (32, 256, 8192), BF16: (256, 8192)}


def measure(limits: Limits) -> Iterator[Result]:
    for share, counts in LOADS.items():
        matrices = draw_matrices(share)
        for rows in counts:
            seconds, size, flops = time_kernels(share, matrices, rows)
            peer = "a Python loop over bfloat16 experts", _time_torch(share, rows)
            name = f"kernels of {share.name}, {rows} tokens"
            yield limits.compare(name, seconds, size=size, flops=flops, peer=peer)


def draw_matrices(share: Share) -> Experts:
    def weight(outputs: int, inputs: int) -> Weight:
        if not share.packed:
            return normal(outputs, inputs) / inputs**0.5
        words = torch.randint(-(2**31), 2**31, (outputs, inputs // 8), device="cuda").int()
        return Int4(words, normal(outputs, inputs // INT4_GROUP) / 5 / inputs**0.5)

    ops, held = CudaKernels(torch.bfloat16), range(share.experts)
    gate_ups = [ops.pack_gated(weight(2 * share.columns, _HIDDEN)) for _ in held]
    downs = [ops.pack(weight(_HIDDEN, share.columns)) for _ in held]
    return Experts(stack(gate_ups, 0, _EXPERTS), stack(downs, 0, _EXPERTS))


def time_kernels(share: Share, matrices: Experts, rows: int) -> tuple[Seconds, float, float]:
    """Returns seconds, and the bytes and FLOPs of only the experts that tokens were routed to."""
    ops, x, drawn = CudaKernels(torch.bfloat16), normal(rows, _HIDDEN), _routes(rows, 4)
    seconds = device_seconds([partial(ops.fused_moe, x, r, matrices, None, 1) for r in drawn])
    held = [chosen[chosen < share.experts] for chosen in drawn[..., :_TOP_K]]
    each = share.weights * (1 / 2 + 2 / INT4_GROUP if share.packed else 2)
    size = each * sum(len(chosen.unique()) for chosen in held) / len(held)
    return seconds, size, 2 * share.weights * sum(map(len, held)) / len(held)


def _time_torch(share: Share, rows: int) -> float:
    """Sorts tokens by expert, and runs two matmuls for each expert that has tokens."""
    gate_ups = normal(share.experts, 2 * share.columns, _HIDDEN)
    downs, x = normal(share.experts, _HIDDEN, share.columns), normal(rows, _HIDDEN)
    experts, weights = (part.flatten() for part in _routes(rows, 1)[0].chunk(2, dim=1))

    def moe() -> Tensor:
        counts, out = experts.long().bincount(minlength=_EXPERTS).tolist(), torch.zeros_like(x)
        for expert, choices in enumerate(experts.argsort().split(counts)[: share.experts]):
            if len(choices):
                gate, up = (x[own := choices // _TOP_K] @ gate_ups[expert].T).chunk(2, dim=1)
                result = (silu(gate) * up) @ downs[expert].T * weights[choices, None]
                out.index_add_(0, own, result.bfloat16())
        return out

    return wall_seconds(moe, 3).median


def _routes(rows: int, count: int) -> Tensor:
    """Every expert is equally likely."""
    generator = torch.Generator("cuda").manual_seed(rows)
    scores = torch.rand(count, rows, _EXPERTS, device="cuda", generator=generator)
    weights, experts = scores.topk(_TOP_K)
    return torch.cat([experts.sort().values.float(), weights], dim=2)
