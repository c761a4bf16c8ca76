"""The kernels for `Scaled` weights compile at real shapes, in their smallest and largest tiles."""

import pytest
import torch

from baton.models.quantization import FOUR_BIT
from bench.gpu.formats import AWQ, GPT_OSS
from engine.kernels.comparison import FORMATS
from engine.kernels.interface.matmul import Experts
from engine.kernels.interface.weights import Scaled
from tests.support.compiling import CAPABILITIES, compiled_kernels

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(
    ("target", "kernels"),
    [
        ("experts", {"_grouped_gemm", "_sum_experts"}),
        ("dense_layers", {"_scaled_matmul", "_sum_splits", "_widen", "_matmul"}),
    ],
)
def test_kernels_compile_within_shared_memory(capability, target, kernels):
    only = "moe", "scaled", "matmul"
    assert (
        compiled_kernels(capability, f"tests.cuda.test_compiling_formats:{target}", only) == kernels
    )


def experts(gpu):
    from engine.kernels.cuda.backend import CudaKernels

    ops, count = CudaKernels(torch.bfloat16, gpu), 8
    for format, hidden, inner, swiglu, counts in (
        ("fp8", 6144, 256, None, (8192,)),  # GLM-5 at tp 8
        ("nvfp4", 7168, 2048, None, (1,)),  # K2.5
        ("mxfp4", 2880, 2880, GPT_OSS, (8192,)),
    ):
        stacks = [
            ops.pack_stack(
                _weight(count * outputs, inputs, FORMATS[format]),
                count,
                gated=gated,
                bias=_empty(count * outputs) if swiglu else None,
            )
            for outputs, inputs, gated in ((2 * inner, hidden, True), (hidden, inner, False))
        ]
        for rows in counts:
            routes = _empty(rows, 2 * 4, dtype=torch.float32)
            ops.fused_moe(_empty(rows, hidden), routes, Experts(*stacks, swiglu), None, 1)


def dense_layers(gpu):
    from engine.kernels.cuda.backend import CudaKernels

    for format, dtype, outputs, inputs, deterministic, counts in (
        (AWQ, torch.float16, 28_672, 4096, False, (1, 8192)),  # Llama-8B's gate and up
        (FORMATS["fp8"], torch.bfloat16, 4608, 7168, False, (1,)),  # DeepSeek-V3's at tp 8
        (FORMATS["nvfp4"], torch.bfloat16, 28_672, 4096, True, (256, 8192)),
    ):
        ops = CudaKernels(dtype, gpu, deterministic=deterministic)
        matrix = ops.pack_gated(_weight(outputs, inputs, format))
        for rows in counts:
            ops.gated_linear(_empty(rows, inputs, dtype=dtype), matrix)


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def _weight(outputs, inputs, layout):
    format, group, has_zeros = layout
    values = _empty(outputs, inputs // 2 if format in FOUR_BIT else inputs, dtype=torch.uint8)
    scales = _empty(outputs, -(-inputs // group), dtype=torch.uint8)
    zeros = scales if has_zeros else None
    return Scaled(
        format, group, values, scales.float() if format in ("int4", "fp8") else scales, zeros
    )
