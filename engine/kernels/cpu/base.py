"""Runs or records operations of the C library. Activations are always float32."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cpu import library
from engine.kernels.cpu.library import CBatch, COp, Kind
from engine.kernels.cpu.recording import Recording
from engine.kernels.interface.base import Norm, Rope, RowKernels


class CpuOps(RowKernels):
    kv_format = "panels"

    device, dtype, is_async = torch.device("cpu"), torch.float32, False

    def __init__(self, threads: int, variant: Path | None = None) -> None:
        variant = variant or library.runnable_variants()[-1]
        self._threads, self._variant = threads, variant
        self.name = f"cpu/{variant.stem}"
        self._library = library.Library(variant, threads)
        self._recording: Recording | None = None

    def rope_cos_sin(self, rope: Rope, batch: Batch) -> Tensor:
        op = COp(Kind.ROPE_COS_SIN, weight=rope.frequencies.data_ptr(), scale=rope.scale)
        return self._apply(op, 2 * len(rope.frequencies), batch=batch)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        op = COp(Kind.RMS_NORM, weight=norm.weight.data_ptr(), epsilon=norm.epsilon)
        return self._apply(op, x.shape[1], x)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        rows, widths = len(parts[0]), [x.shape[1] for x in parts]
        out = (self._recording or torch).empty(rows, sum(widths))
        for x, columns in zip(parts, out.split(widths, dim=1), strict=True):
            op = COp(Kind.COPY, x.shape[1], out.shape[1], x=address(x), out=columns.data_ptr())
            self._run(op, CBatch(rows))
        return out

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return self._apply(COp(Kind.SIGMOID_GATE, residual=address(x)), x.shape[1], gates)

    def _named(self, name: str, params: ctypes.Structure) -> COp:
        """Returns an operation for an exported `Kernel`, which finds `params` in `Op.weight`."""
        op = COp(Kind.NAMED, weight=ctypes.addressof(params), kernel=self._library.kernel(name))
        op.params = params  # so that they last as long as a recording of the operation
        return op

    def _apply(
        self, op: COp, width: int, x: Tensor | None = None, batch: Batch | None = None
    ) -> Tensor:
        """Sets the input of `op` and allocates its output, then runs or records it."""
        tokens = c_batch(batch) if batch else CBatch()
        if x is not None:
            op.x, (tokens.num_tokens, op.inputs) = address(x), x.shape
        out = (self._recording or torch).empty(tokens.num_tokens, width)
        op.out, op.outputs = out.data_ptr(), width
        self._run(op, tokens)
        return out

    def _run(self, op: COp, batch: CBatch) -> None:
        if self._recording:
            self._recording.ops.append(op)
        else:
            self._library.run(op, batch)


def address(activations: Tensor | None) -> int | None:
    if activations is None:
        return None
    if activations.dtype != torch.float32 or not activations.is_contiguous():
        raise ValueError("the CPU kernels take contiguous float32 activations")
    return activations.data_ptr()


def c_batch(batch: Batch) -> CBatch:
    addresses = (array.buffer_info()[0] for array in batch.kernel_arrays)
    sequences = len(batch.block_table_starts)
    return CBatch(batch.num_tokens, sequences, *addresses, address(batch.features))
