"""Compares one small layer's output with the reference kernels'. Takes `cpu` or `cuda`."""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from cluster.checks.doctor.probes.run import KernelResult, answer
from engine.kernels.batch import Batch
from engine.kernels.interface import Kernels
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.base import Norm, Rope
from engine.kernels.reference import ReferenceKernels

_TOKENS, _HIDDEN = 40, 128
_HEADS = Heads(queries=4, keys=2, width=64, scale=0.125)
_BLOCKS = [3, 1, 2]


def compare(kernels: Kernels, dtype: torch.dtype) -> KernelResult:
    ours, expected = (_layer(ops, dtype).float().cpu() for ops in (kernels, ReferenceKernels()))
    error = (ours - expected).abs().max() / expected.abs().max()
    return KernelResult(kernels.name, error.item() if error.isfinite() else None)


def _layer(ops: Kernels, dtype: torch.dtype) -> Tensor:
    noise = torch.Generator().manual_seed(0)

    def drawn(rows: int, columns: int, scale: float) -> Tensor:
        return (torch.randn(rows, columns, generator=noise) * scale).to(ops.device, dtype)

    batch = Batch.of([([0] * _TOKENS, 0, _BLOCKS)])
    shape = (len(_BLOCKS) + 1, _HEADS.keys, 2, BLOCK_TOKENS, _HEADS.width)
    kv = torch.zeros(shape, dtype=dtype, device=ops.device)
    rope = Rope(0.7 ** torch.arange(_HEADS.width // 2, device=ops.device).float(), 1)
    norm = Norm(torch.ones(_HIDDEN, device=ops.device), 1e-6)
    x = ops.rms_norm(drawn(_TOKENS, _HIDDEN, 3).to(ops.dtype), norm)
    projection = drawn((_HEADS.queries + 2 * _HEADS.keys) * _HEADS.width, _HIDDEN, 0.1)
    qkv = ops.linear(x, ops.pack(projection))
    queries = ops.store_kv(qkv, ops.rope_cos_sin(rope, batch), _HEADS, kv, batch)
    gate = ops.pack_gated(drawn(2 * _HIDDEN, _HEADS.queries * _HEADS.width, 0.1))
    return ops.gated_linear(ops.attend(queries, _HEADS, kv, batch), gate)


def _on_cpu() -> Iterator[KernelResult]:
    from engine.kernels.cpu.backend import CpuKernels

    yield compare(CpuKernels(threads=2), torch.bfloat16)


def _on_gpus() -> Iterator[KernelResult]:
    from engine.kernels.cuda.backend import CudaKernels

    torch.cuda.init()
    for index in range(torch.cuda.device_count()):
        with torch.cuda.device(index):
            yield compare(CudaKernels(torch.float16), torch.float16)


if __name__ == "__main__":
    answer(list(_on_cpu() if sys.argv[1] == "cpu" else _on_gpus()))
