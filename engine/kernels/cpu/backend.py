"""The kernel interface on the C library. Activations are float32, whatever the weights' type."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cpu import library, packing
from engine.kernels.cpu.library import CBatch, CCache, CMatrix, COp, CRouting, CSampleParams, Kind
from engine.kernels.cpu.recording import Recording
from engine.kernels.interface import (
    Experts,
    Forward,
    Heads,
    Int8,
    Kernels,
    LayerKV,
    Matrix,
    MLAInputs,
    MoEGate,
    Norm,
    Rope,
    SampleParams,
    Weight,
)

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 4}
_SOFTMAX_FLOATS = 2  # a partial result ends with the softmax's maximum and sum


class CpuKernels(Kernels):
    kv_format = "panels"
    device, dtype, is_async = torch.device("cpu"), torch.float32, False

    def __init__(self, threads: int, variant: Path | None = None) -> None:
        variant = variant or library.runnable_variants()[-1]
        self._threads, self._variant = threads, variant
        self.name = f"cpu/{variant.stem}"
        self._library = library.Library(variant, threads)
        self._recording: Recording | None = None

    def clone(self) -> "CpuKernels":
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

    def embed(self, matrix: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        op = COp(Kind.EMBED, scale=scale, matrix=_c_matrix(matrix))
        return self._apply(op, matrix.inputs, batch=batch)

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
            op = COp(Kind.COPY, x.shape[1], out.shape[1], x=_address(x), out=columns.data_ptr())
            self._run(op, CBatch(rows))
        return out

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        op = COp(Kind.LINEAR, scale=scale, residual=_address(residual), matrix=_c_matrix(matrix))
        return self._apply(op, matrix.stacked * matrix.outputs, x)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._apply(
            COp(Kind.LINEAR, matrix=_c_matrix(matrix, gated=True)), matrix.outputs, x
        )

    def select_experts(self, x: Tensor, gate: MoEGate) -> Tensor:
        config = gate.config
        matmul = COp(Kind.LINEAR, scale=1, matrix=_c_matrix(gate.matrix, exact=True))
        routing = CRouting(_address(gate.bias), top_k=config.chosen, normalize=config.normalize)
        routing.groups, routing.top_groups = config.groups, config.chosen_groups
        op = COp(Kind.SELECT_EXPERTS, scale=config.scale, routing=routing)
        return self._apply(op, 2 * config.chosen, self._apply(matmul, config.count, x))

    def fused_moe(
        self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None, scale: float
    ) -> Tensor:
        top_k = routes.shape[1] // 2
        routing = CRouting(routes=_address(routes), top_k=top_k)
        gate_up, down = _c_matrix(experts.gate_up, gated=True), _c_matrix(experts.down)
        # Room per (token, expert) pair: one sorted index, and at most one job of three integers.
        jobs = self._apply(COp(Kind.GROUP_BY_EXPERT, matrix=gate_up, routing=routing), 4 * top_k, x)
        routing.jobs = jobs.data_ptr()
        for matrix in (gate_up, down):
            op = COp(Kind.EXPERT_LINEAR, scale=scale, matrix=matrix, routing=routing)
            x = self._apply(op, top_k * matrix.width, x)
        op = COp(Kind.SUM_EXPERTS, residual=_address(residual), matrix=down, routing=routing)
        return self._apply(op, experts.down.outputs, x)

    def store_kv(
        self, qkv: Tensor, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        op = _paged_op(Kind.STORE_KV, heads, kv)
        op.cache.cos_sin = _address(cos_sin)
        return self._apply(op, heads.queries * heads.width, qkv, batch)

    def store_mla(
        self, parts: MLAInputs, cos_sin: Tensor, heads: Heads, kv: LayerKV, batch: Batch
    ) -> Tensor:
        op = _paged_op(Kind.STORE_MLA, heads, kv)
        op.cache.cos_sin = _address(cos_sin)
        op.cache.query_tails, op.cache.keys = _address(parts.query_tails), _address(parts.keys)
        return self._apply(op, heads.queries * heads.width, parts.queries, batch)

    def attend(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        width = heads.queries * (heads.latent or heads.width)
        return self._apply(_paged_op(Kind.ATTENTION, heads, kv), width, queries, batch)

    def attend_partial(self, queries: Tensor, heads: Heads, kv: LayerKV, batch: Batch) -> Tensor:
        width = (heads.latent or heads.width) + _SOFTMAX_FLOATS
        op = _paged_op(Kind.PARTIAL_ATTENTION, heads, kv)
        out = self._apply(op, heads.queries * width, queries, batch)
        return out.view(heads.queries, len(queries), width)

    def merge_partials(self, parts: Tensor) -> Tensor:
        dcp, heads, tokens, width = parts.shape
        op = COp(Kind.MERGE_PARTIALS, cache=CCache(heads=heads, dcp=dcp))
        flat = parts.view(tokens, dcp * heads * width)  # only its size matters to `_apply`
        return self._apply(op, heads * (width - _SOFTMAX_FLOATS), flat)

    def sample(self, logits: Tensor, params: Sequence[SampleParams]) -> Tensor:
        array = (CSampleParams * len(params))(
            *(
                CSampleParams(p.temperature, p.top_p, p.min_p, p.top_k, p.key, p.key >> 32, p.mask)
                for p in params
            )
        )
        tokens = torch.empty(len(params), dtype=torch.int32)
        op = COp(Kind.SAMPLE, inputs=logits.shape[1], x=_address(logits))
        op.weight, op.out = ctypes.addressof(array), tokens.data_ptr()
        self._library.run(op, CBatch(len(params)))
        return tokens

    def compile(self, forward: Forward, max_tokens: int) -> Forward:
        self._recording = recording = Recording()
        try:
            out = forward(Batch.of([([0] * max_tokens, 0, [0])]))
        finally:
            self._recording = None
        ops = (COp * len(recording.ops))(*recording.ops)
        owners = (forward, recording)  # keeps alive all the memory that the ops point to

        def replay(batch: Batch, _owners: object = owners) -> Tensor:
            if batch.num_tokens > max_tokens:
                raise ValueError(f"{batch.num_tokens} tokens are over the limit of {max_tokens}")
            self._library.run(ops, _c_batch(batch))
            return out[: batch.num_tokens]

        return replay

    def _apply(
        self, op: COp, width: int, x: Tensor | None = None, batch: Batch | None = None
    ) -> Tensor:
        """Sets the input of `op` and allocates its output, then runs or records it."""
        c_batch = _c_batch(batch) if batch else CBatch()
        if x is not None:
            op.x, (c_batch.num_tokens, op.inputs) = _address(x), x.shape
        out = (self._recording or torch).empty(c_batch.num_tokens, width)
        op.out, op.outputs = out.data_ptr(), width
        self._run(op, c_batch)
        return out

    def _run(self, op: COp, batch: CBatch) -> None:
        if self._recording:
            self._recording.ops.append(op)
        else:
            self._library.run(op, batch)


def _address(activations: Tensor | None) -> int | None:
    if activations is None:
        return None
    if activations.dtype != torch.float32 or not activations.is_contiguous():
        raise ValueError("the CPU kernels take contiguous float32 activations")
    return activations.data_ptr()


def _c_matrix(matrix: Matrix, *, gated: bool = False, exact: bool = False) -> CMatrix:
    scales = None if matrix.scales is None else matrix.scales.data_ptr()
    addresses = matrix.data.data_ptr(), scales, _address(matrix.bias)
    shape = matrix.stacked, matrix.inputs, matrix.outputs
    return CMatrix(*addresses, _TYPES[matrix.dtype], *shape, matrix.first, gated, exact)


def _paged_op(kind: Kind, heads: Heads, kv: LayerKV) -> COp:
    cache = CCache(kv.data_ptr(), *(n * kv.itemsize for n in kv.stride()[:2]))
    cache.page_bytes, cache.type = kv.shape[3] * kv.shape[4] * kv.itemsize, _TYPES[kv.dtype]
    cache.heads, cache.kv_heads = heads.queries, heads.keys
    cache.head_dim, cache.latent = heads.width, heads.latent
    cache.dcp, cache.dcp_rank = heads.dcp, heads.dcp_rank
    cache.hides_first = heads.hides_first
    if heads.query_norm:
        cache.query_norm = heads.query_norm.weight.data_ptr()
    if heads.key_norm:
        cache.key_norm = heads.key_norm.weight.data_ptr()
    epsilon = heads.key_norm.epsilon if heads.key_norm else 0
    return COp(kind, scale=heads.scale, epsilon=epsilon, cache=cache)


def _c_batch(batch: Batch) -> CBatch:
    addresses = (array.buffer_info()[0] for array in batch.arrays)
    sequences = len(batch.block_table_starts)
    return CBatch(batch.num_tokens, sequences, *addresses, _address(batch.features))
