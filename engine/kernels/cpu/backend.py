"""The kernel interface on the C library. Activations are float32 whatever the weights are."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from engine.kernels.cpu import packing
from engine.kernels.cpu.library import (
    CBatch,
    CCache,
    CDraw,
    CMatrix,
    COp,
    CRouting,
    Kind,
    Library,
    runnable_variants,
)
from engine.kernels.cpu.recording import Recording
from engine.kernels.interface import (
    Batch,
    Draw,
    Forward,
    Heads,
    Int8,
    LatentParts,
    LayerKV,
    Matrix,
    MoEGate,
    Norm,
    Rope,
    Weight,
)

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 4}


class CpuKernels:
    kv_format = "panels"
    device, dtype, is_deferred = torch.device("cpu"), torch.float32, False

    def __init__(self, threads: int, variant: Path | None = None) -> None:
        variant = variant or runnable_variants()[-1]
        self._threads, self._variant = threads, variant
        self.name = f"cpu/{variant.stem}"
        self._library = Library(variant, threads)
        self._recording: Recording | None = None

    def twin(self) -> "CpuKernels":
        return CpuKernels(self._threads, self._variant)

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        matrix = Matrix.of(weight, None if bias is None else packing.pad_rows(bias))
        if isinstance(weight, Int8):
            return matrix._replace(data=packing.int8_panels(weight), scales=None)
        if matrix.scales is None:
            return matrix._replace(data=packing.to_panels(matrix.data))
        words = packing.to_panels(matrix.data ^ packing.NIBBLE_SIGNS)
        return matrix._replace(data=words, scales=packing.to_panels(matrix.scales))

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        outputs = Matrix.of(weight).outputs // 2
        if isinstance(weight, Tensor):
            weight = packing.interleave(weight)
        else:
            weight = type(weight)(*map(packing.interleave, weight))
        bias = None if bias is None else packing.interleave(bias)
        return self.pack(weight, bias)._replace(outputs=outputs)

    def embed(self, table: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        op = COp(Kind.EMBED, scale=scale, matrix=_matrix(table))
        return self._apply(op, table.inputs, batch=batch)

    def rotations(self, rope: Rope, batch: Batch) -> Tensor:
        op = COp(Kind.ROTATIONS, weight=rope.frequencies.data_ptr(), scale=rope.scale)
        return self._apply(op, 2 * len(rope.frequencies), batch=batch)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        op = COp(Kind.RMS_NORM, weight=norm.weight.data_ptr(), epsilon=norm.epsilon)
        return self._apply(op, x.shape[1], x)

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        op = COp(Kind.LINEAR, scale=scale, residual=_address(residual), matrix=_matrix(matrix))
        return self._apply(op, matrix.stacked * matrix.outputs, x)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._apply(COp(Kind.LINEAR, matrix=_matrix(matrix, gated=True)), matrix.outputs, x)

    def route(self, x: Tensor, router: MoEGate) -> Tensor:
        rule = router.rule
        product = COp(Kind.LINEAR, scale=1, matrix=_matrix(router.gate, exact=True))
        routing = CRouting(_address(router.bias), chosen=rule.chosen, normalize=rule.normalize)
        routing.groups, routing.chosen_groups = rule.groups, rule.chosen_groups
        op = COp(Kind.ROUTE, scale=rule.scale, routing=routing)
        return self._apply(op, 2 * rule.chosen, self._apply(product, rule.count, x))

    def mix_experts(
        self,
        x: Tensor,
        routes: Tensor,
        gate_up: Matrix,
        down: Matrix,
        residual: Tensor | None = None,
        scale: float = 1,
    ) -> Tensor:
        chosen = routes.shape[1] // 2
        routing = CRouting(routes=_address(routes), chosen=chosen)
        first, second = _matrix(gate_up, gated=True), _matrix(down)
        # Each choice takes one integer, and at most one job of three.
        jobs = self._apply(COp(Kind.GROUP_BY_EXPERT, matrix=first, routing=routing), 4 * chosen, x)
        routing.jobs = jobs.data_ptr()
        for matrix in (first, second):
            op = COp(Kind.EXPERT_LINEAR, scale=scale, matrix=matrix, routing=routing)
            x = self._apply(op, chosen * matrix.width, x)
        op = COp(Kind.SUM_EXPERTS, residual=_address(residual), matrix=second, routing=routing)
        return self._apply(op, down.outputs, x)

    def store_kv(
        self, qkv: Tensor, rotations: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        op = _paged(Kind.STORE_KV, heads, kv)
        op.cache.rotations = _address(rotations)
        return self._apply(op, heads.queries * heads.width, qkv, batch)

    def store_latent(
        self, parts: LatentParts, rotations: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        op = _paged(Kind.STORE_LATENT, heads, kv)
        op.cache.rotations = _address(rotations)
        op.cache.query_tails, op.cache.keys = _address(parts.query_tails), _address(parts.keys)
        return self._apply(op, heads.queries * heads.width, parts.queries, batch)

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        width = heads.queries * (heads.latent or heads.width)
        return self._apply(_paged(Kind.ATTEND, heads, kv), width, queries, batch)

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        rows = (CDraw * len(draws))(
            *(
                CDraw(d.temperature, d.top_p, d.min_p, d.top_k, d.key, d.key >> 32, d.mask)
                for d in draws
            )
        )
        tokens = torch.empty(len(draws), dtype=torch.int32)
        op = COp(Kind.SAMPLE, inputs=logits.shape[1], x=_address(logits))
        op.weight, op.out = ctypes.addressof(rows), tokens.data_ptr()
        self._library.run(op, CBatch(len(draws)))
        return tokens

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


def _address(activations: Tensor | None) -> int | None:
    if activations is None:
        return None
    if activations.dtype != torch.float32 or not activations.is_contiguous():
        raise ValueError("the CPU kernels take contiguous float32 activations")
    return activations.data_ptr()


def _matrix(matrix: Matrix, *, gated: bool = False, exact: bool = False) -> CMatrix:
    scales = None if matrix.scales is None else matrix.scales.data_ptr()
    addresses = matrix.data.data_ptr(), scales, _address(matrix.bias)
    shape = matrix.stacked, matrix.inputs, matrix.outputs
    return CMatrix(*addresses, _TYPES[matrix.dtype], *shape, matrix.first, gated, exact)


def _paged(kind: Kind, heads: Heads, kv: LayerKV) -> COp:
    cache = CCache(kv.data_ptr(), *(n * kv.itemsize for n in kv.stride()[:2]))
    cache.page_bytes, cache.type = kv.shape[3] * kv.shape[4] * kv.itemsize, _TYPES[kv.dtype]
    cache.heads, cache.kv_heads = heads.queries, heads.keys
    cache.head_dim, cache.latent = heads.width, heads.latent
    if heads.query_norm:
        cache.query_norm = heads.query_norm.weight.data_ptr()
    if heads.key_norm:
        cache.key_norm = heads.key_norm.weight.data_ptr()
    epsilon = heads.key_norm.epsilon if heads.key_norm else 0
    return COp(kind, scale=heads.scale, epsilon=epsilon, cache=cache)


def _describe(batch: Batch) -> CBatch:
    addresses = (array.buffer_info()[0] for array in batch.arrays)
    return CBatch(batch.rows, len(batch.table_starts), *addresses, _address(batch.features))
