"""The kernel interface on the C library. Activations are float32 whatever the weights are."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from engine.kernels.cpu import packing
from engine.kernels.cpu.library import CBatch, CDraw, COp, Kind, Library, runnable_variants
from engine.kernels.cpu.recording import Recording
from engine.kernels.interface import Batch, Draw, Forward, Heads, LayerKV, Matrix, Norm, Rope

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


class CpuKernels:
    kv_format = "panels"

    def __init__(self, threads: int, variant: Path | None = None) -> None:
        variant = variant or runnable_variants()[-1]
        self.name = f"cpu/{variant.stem}"
        self._library = Library(variant, threads)
        self._recording: Recording | None = None

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        if bias is not None:
            bias = packing.pad_rows(bias.float())
        outputs, inputs = weight.shape
        return Matrix(packing.to_panels(weight), bias, inputs, outputs, weight.dtype)

    def pack_gated(self, weight: Tensor, bias: Tensor | None = None) -> Matrix:
        if bias is not None:
            bias = packing.interleave(*bias.chunk(2))
        matrix = self.pack(packing.interleave(*weight.chunk(2)), bias)
        return matrix._replace(outputs=len(weight) // 2)

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        op = COp(Kind.EMBED, _TYPES[table.dtype], weight=table.data.data_ptr())
        return self._apply(op, table.inputs, batch=batch)

    def rotations(self, rope: Rope, batch: Batch) -> Tensor:
        op = COp(Kind.ROTATIONS, weight=rope.frequencies.data_ptr(), scale=rope.scale)
        return self._apply(op, 2 * len(rope.frequencies), batch=batch)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        op = COp(Kind.RMS_NORM, weight=norm.weight.data_ptr(), epsilon=norm.epsilon)
        return self._apply(op, x.shape[1], x)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        op = _product(Kind.LINEAR, matrix)
        if residual is not None:
            op.residual = _address(residual)
        return self._apply(op, matrix.outputs, x)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._apply(_product(Kind.GATED_LINEAR, matrix), matrix.outputs, x)

    def store_kv(
        self, qkv: Tensor, rotations: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        op = _paged(Kind.STORE_KV, heads, kv)
        op.rotations = _address(rotations)
        if heads.norms:
            op.query_norm, op.key_norm = (norm.weight.data_ptr() for norm in heads.norms)
            op.epsilon = heads.norms[0].epsilon
        return self._apply(op, heads.queries * heads.width, qkv, batch)

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        return self._apply(_paged(Kind.ATTEND, heads, kv), queries.shape[1], queries, batch)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> list[int]:
        rows = (CDraw * len(draws))(
            *(CDraw(d.temperature, d.top_p, d.min_p, d.top_k, d.key, d.key >> 32) for d in draws)
        )
        tokens = (ctypes.c_int32 * len(draws))()
        op = COp(Kind.SAMPLE, inputs=logits.shape[1], x=_address(logits))
        op.weight, op.out = ctypes.addressof(rows), ctypes.addressof(tokens)
        self._library.run(op, CBatch(len(draws)))
        return list(tokens)

    def compile(self, forward: Forward, max_rows: int) -> Forward:
        self._recording = recording = Recording()
        try:
            out = forward(Batch.of([([0] * max_rows, 0, [0])]))
        finally:
            self._recording = None
        ops = (COp * len(recording.ops))(*recording.ops)
        owners = (forward, recording)  # of all that the operations point to

        def replay(batch: Batch, _owners: object = owners) -> Tensor:
            if batch.rows > max_rows:
                raise ValueError(f"a step of {batch.rows} rows is over the limit of {max_rows}")
            self._library.run(ops, _describe(batch))
            return out[: batch.rows]

        return replay

    def _apply(
        self, op: COp, width: int, x: Tensor | None = None, batch: Batch | None = None
    ) -> Tensor:
        """Gives `op` its input and an output, then runs or records it."""
        rows = _describe(batch) if batch else CBatch()
        if x is not None:
            op.x, (rows.rows, op.inputs) = _address(x), x.shape
        out = (self._recording or torch).empty(rows.rows, width)
        op.out, op.outputs = out.data_ptr(), width
        if self._recording:
            self._recording.ops.append(op)
        else:
            self._library.run(op, rows)
        return out


def _address(activations: Tensor) -> int:
    if activations.dtype != torch.float32 or not activations.is_contiguous():
        raise ValueError("the CPU kernels take contiguous float32 activations")
    return activations.data_ptr()


def _product(kind: Kind, matrix: Matrix) -> COp:
    bias = None if matrix.bias is None else matrix.bias.data_ptr()
    return COp(kind, _TYPES[matrix.dtype], weight=matrix.data.data_ptr(), bias=bias)


def _paged(kind: Kind, heads: Heads, kv: LayerKV) -> COp:
    op = COp(kind, _TYPES[kv.dtype], pages=kv.data_ptr(), scale=heads.width**-0.5)
    op.heads, op.kv_heads, op.head_dim = heads.queries, heads.keys, heads.width
    op.block_bytes, op.head_bytes, op.page_bytes = (n * kv.itemsize for n in kv.stride()[:3])
    return op


def _describe(batch: Batch) -> CBatch:
    arrays = (batch.tokens, batch.positions, batch.starts, batch.tables, batch.table_starts)
    return CBatch(batch.rows, len(batch.table_starts), *(a.buffer_info()[0] for a in arrays))
