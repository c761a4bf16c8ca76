"""Times dense layers with `Scaled` weights, and compares the same layers in bfloat16."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from bench.gpu.formats import AWQ
from bench.gpu.results import Result
from bench.gpu.timing import Limits, Seconds, bytes_of, device_seconds
from engine.kernels.comparison import Side, WeightFormat
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.interface.weights import Matrix

_L2_OVERFLOW = 256 << 20


class Layer(NamedTuple):
    name: str
    outputs: int  # of a gated layer, half are gates
    inputs: int
    format: WeightFormat
    gated: bool = False


LAYERS = (
    Layer("Llama-8B's gate and up in AWQ", 28_672, 4096, AWQ, gated=True),
    Layer("Llama-8B's down_proj in AWQ", 4096, 14_336, AWQ),
    Layer("Llama-8B's gate and up in FP8", 28_672, 4096, "fp8", gated=True),
    Layer("Llama-8B's o_proj in NVFP4", 4096, 4096, "nvfp4"),
    Layer("DeepSeek-V3's q_a_proj in FP8", 1536, 7168, "fp8"),
    Layer("GLM-5's o_proj in FP8 at tp 8", 6144, 2048, "fp8"),
)


def measure(limits: Limits) -> Iterator[Result]:
    """Of the counts of tokens, 256 is the most that widens in registers."""
    for layer in LAYERS:
        for rows in (1, 32, 256, 512, 8192):
            seconds, size = _time(layer, rows)
            peer = "the bfloat16 layer", _time(layer._replace(format=None), rows)[0].median
            flops = 2 * rows * layer.outputs * layer.inputs
            name = f"{layer.name}, {rows} tokens"
            yield limits.compare(name, seconds, size=size, flops=flops, peer=peer)


def _time(layer: Layer, rows: int) -> tuple[Seconds, int]:
    """Also returns the matrix's bytes."""
    ops = CudaKernels(torch.bfloat16)
    side, pack = Side(ops, ops.dtype, ops.device), ops.pack_gated if layer.gated else ops.pack
    x, copies = side.rows(rows, layer.inputs), list[Matrix]()
    while bytes_of(*copies) < _L2_OVERFLOW:
        copies.append(pack(side.weight(layer.outputs, layer.inputs, layer.format)))
    multiply = ops.gated_linear if layer.gated else ops.linear
    return device_seconds([partial(multiply, x, matrix) for matrix in copies]), bytes_of(copies[0])
