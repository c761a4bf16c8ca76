"""Times one rank's routed experts, and compares plain torch on bfloat16 weights."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from baton.models.moe import ClampedSwiglu
from bench.gpu.formats import GPT_OSS
from bench.gpu.results import Result
from bench.gpu.timing import Limits, Seconds, bytes_of, device_seconds, normal, wall_seconds
from engine.kernels.comparison import Side
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.interface.matmul import Experts
from engine.kernels.interface.weights import Matrix, stack


class Share(NamedTuple):
    """The experts that one rank holds, and how many columns of each. The defaults are K2.5's."""

    name: str
    experts: int
    columns: int
    format: str | None = "int4"
    hidden: int = 7168
    total: int = 384
    top_k: int = 8
    swiglu: ClampedSwiglu | None = None  # such experts also have biases

    @property
    def weights(self) -> int:
        """The number of weights in one expert."""
        return 3 * self.hidden * self.columns


EP8, TP8 = Share("INT4 experts at ep 8", 48, 2048), Share("INT4 experts at tp 8", 384, 256)
BF16 = Share("bfloat16 experts at ep 8", 48, 2048, format=None)
NVFP4 = Share("K2.5's NVFP4 experts at ep 8", 48, 2048, "nvfp4")
FP8_EP8 = Share("DeepSeek-V3's FP8 experts at ep 8", 32, 2048, "fp8", total=256)
FP8_TP8 = Share("GLM-5's FP8 experts at tp 8", 256, 256, "fp8", hidden=6144, total=256)
MXFP4 = Share(
    "gpt-oss-120b's MXFP4 experts", 128, 2880, "mxfp4", hidden=2880, total=128, top_k=4,
    swiglu=GPT_OSS,
)  # fmt: skip
# Token counts. With ep, they include the tokens of all eight ranks.
LOADS = {EP8: (32, 256, 8192), TP8: (32, 256, 8192), BF16: (256, 8192)}
LOADS |= dict.fromkeys((NVFP4, FP8_EP8, FP8_TP8, MXFP4), (32, 256, 8192))


def measure(limits: Limits) -> Iterator[Result]:
    for share, counts in LOADS.items():
        matrices = draw_matrices(share)
        for rows in counts:
            seconds, size, flops = time_kernels(share, matrices, rows)
            peer = "a Python loop over bfloat16 experts", _time_torch(share, rows)
            name = f"kernels of {share.name}, {rows} tokens"
            yield limits.compare(name, seconds, size=size, flops=flops, peer=peer)


def draw_matrices(share: Share) -> Experts:
    ops = CudaKernels(torch.bfloat16)
    side = Side(ops, ops.dtype, ops.device)

    def draw(outputs: int, inputs: int, *, gated: bool) -> Matrix:
        pack, bias = (
            ops.pack_gated if gated else ops.pack,
            side.rows(outputs) if share.swiglu else None,
        )
        held = [
            pack(side.weight(outputs, inputs, share.format), bias) for _ in range(share.experts)
        ]
        return stack(held, 0, share.total)

    gate_up = draw(2 * share.columns, share.hidden, gated=True)
    return Experts(gate_up, draw(share.hidden, share.columns, gated=False), share.swiglu)


def time_kernels(share: Share, matrices: Experts, rows: int) -> tuple[Seconds, float, float]:
    """Returns seconds, and the bytes and FLOPs of only the experts that tokens were routed to."""
    ops, x, drawn = CudaKernels(torch.bfloat16), normal(rows, share.hidden), _routes(share, rows, 4)
    seconds = device_seconds([partial(ops.fused_moe, x, r, matrices, None, 1) for r in drawn])
    held = [chosen[chosen < share.experts] for chosen in drawn[..., : share.top_k]]
    each = bytes_of(*matrices) / share.experts
    size = each * sum(len(chosen.unique()) for chosen in held) / len(held)
    return seconds, size, 2 * share.weights * sum(map(len, held)) / len(held)


def _time_torch(share: Share, rows: int) -> float:
    """Sorts tokens by expert, and runs two matmuls for each expert that has tokens."""
    gate_ups = normal(share.experts, 2 * share.columns, share.hidden)
    downs, x = normal(share.experts, share.hidden, share.columns), normal(rows, share.hidden)
    experts, weights = (part.flatten() for part in _routes(share, rows, 1)[0].chunk(2, dim=1))

    def moe() -> Tensor:
        counts, out = experts.long().bincount(minlength=share.total).tolist(), torch.zeros_like(x)
        for expert, choices in enumerate(experts.argsort().split(counts)[: share.experts]):
            if len(choices):
                gate, up = (x[own := choices // share.top_k] @ gate_ups[expert].T).chunk(2, dim=1)
                result = (silu(gate) * up) @ downs[expert].T * weights[choices, None]
                out.index_add_(0, own, result.bfloat16())
        return out

    return wall_seconds(moe, 3).median


def _routes(share: Share, rows: int, count: int) -> Tensor:
    """Every expert is equally likely."""
    generator = torch.Generator("cuda").manual_seed(rows)
    scores = torch.rand(count, rows, share.total, device="cuda", generator=generator)
    weights, experts = scores.topk(share.top_k)
    return torch.cat([experts.sort().values.float(), weights], dim=2)
