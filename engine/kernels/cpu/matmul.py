"""Embeddings, linear layers and MoE on the C library."""

from collections.abc import Callable

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cpu import packing
from engine.kernels.cpu.base import CpuOps, address
from engine.kernels.cpu.library import CMatrix, COp, CRouting, Kind
from engine.kernels.cpu.packing import BYTE_SCALE_TYPES, ELEMENT_TYPES, TYPES
from engine.kernels.interface.matmul import Experts, MatmulKernels, MoEGate
from engine.kernels.interface.weights import Int8, Matrix, Scaled, Weight, stack, take_rows


class CpuMatmul(CpuOps, MatmulKernels):
    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        matrix = Matrix.of(weight, None if bias is None else packing.pad_rows(bias))
        if isinstance(weight, Int8):
            return matrix._replace(data=packing.int8_panels(weight), scales=None)
        if isinstance(weight, Scaled):
            data = packing.scaled_groups(weight)
            # The data holds all three. What is left of `zeros` tells that there are some.
            zeros = None if weight.zeros is None else data.new_empty(0)
            return matrix._replace(data=data, scales=None, zeros=zeros, row_scales=None)
        return matrix._replace(data=packing.to_panels(matrix.data))

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return _pack_gated(self.pack, weight, bias)

    def pack_stack(
        self, weight: Weight, count: int, *, gated: bool, bias: Tensor | None = None
    ) -> Matrix:
        """Experts in Kimi's format have a slower kernel of their own, which rounds differently.

        Their KV may be in a disk tier, under a fingerprint that promises that kernel's bits.
        """
        matrix = Matrix.of(weight)
        if (matrix.format, matrix.group) != ("int4", 32) or matrix.zeros is not None:
            return super().pack_stack(weight, count, gated=gated, bias=bias)
        pack, rows = _pack_int4_panels, matrix.outputs // count
        cuts = (slice(index * rows, (index + 1) * rows) for index in range(count))
        parts = ((take_rows(weight, cut), None if bias is None else bias[cut]) for cut in cuts)
        return stack([_pack_gated(pack, *part) if gated else pack(*part) for part in parts])

    def embed(self, matrix: Matrix, batch: Batch, scale: float = 1) -> Tensor:
        if matrix.format:
            raise ValueError(f"an embedding cannot be in {matrix.format}")
        op = COp(Kind.EMBED, scale=scale, matrix=c_matrix(matrix))
        return self._apply(op, matrix.inputs, batch=batch)

    def linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        op = COp(Kind.LINEAR, scale=scale, residual=address(residual), matrix=c_matrix(matrix))
        return self._apply(op, matrix.stacked * matrix.outputs, x)

    def gated_linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._apply(COp(Kind.LINEAR, matrix=c_matrix(matrix, gated=True)), matrix.outputs, x)

    def select_experts(self, x: Tensor, gate: MoEGate) -> Tensor:
        config = gate.config
        matmul = COp(Kind.LINEAR, scale=1, matrix=c_matrix(gate.matrix, exact=True))
        routing = CRouting(address(gate.bias), top_k=config.chosen, normalize=config.normalize)
        routing.groups, routing.top_groups = config.groups, config.chosen_groups
        op = COp(Kind.SELECT_EXPERTS, scale=config.scale, routing=routing)
        return self._apply(op, 2 * config.chosen, self._apply(matmul, config.count, x))

    def fused_moe(
        self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None, scale: float
    ) -> Tensor:
        top_k = routes.shape[1] // 2
        routing = CRouting(routes=address(routes), top_k=top_k)
        gate_up, down = c_matrix(experts.gate_up, gated=True), c_matrix(experts.down)
        if experts.swiglu:
            gate_up.swiglu_alpha, gate_up.swiglu_limit = experts.swiglu.alpha, experts.swiglu.limit
        # Room per (token, expert) pair: one sorted index, and at most one job of three integers.
        jobs = self._apply(COp(Kind.GROUP_BY_EXPERT, matrix=gate_up, routing=routing), 4 * top_k, x)
        routing.jobs = jobs.data_ptr()
        for matrix in (gate_up, down):
            op = COp(Kind.EXPERT_LINEAR, scale=scale, matrix=matrix, routing=routing)
            x = self._apply(op, top_k * matrix.width, x)
        op = COp(Kind.SUM_EXPERTS, residual=address(residual), matrix=down, routing=routing)
        return self._apply(op, experts.down.outputs, x)


def _pack_gated(
    pack: Callable[[Weight, Tensor | None], Matrix], weight: Weight, bias: Tensor | None
) -> Matrix:
    interleave = packing.interleave
    rows = interleave(weight) if isinstance(weight, Tensor) else weight.map(interleave)
    matrix = pack(rows, None if bias is None else interleave(bias))
    return matrix._replace(outputs=Matrix.of(weight).outputs // 2)


def _pack_int4_panels(weight: Weight, bias: Tensor | None) -> Matrix:
    assert isinstance(weight, Scaled)
    data, scales = packing.int4_panels(weight)
    matrix = Matrix.of(weight, None if bias is None else packing.pad_rows(bias))
    return matrix._replace(data=data, scales=scales)


def c_matrix(matrix: Matrix, *, gated: bool = False, exact: bool = False) -> CMatrix:
    scales = None if matrix.scales is None else matrix.scales.data_ptr()
    addresses = matrix.data.data_ptr(), scales, address(matrix.bias)
    shape = matrix.stacked, matrix.inputs, matrix.outputs
    if matrix.format is None or matrix.scales is not None:
        return CMatrix(*addresses, TYPES[matrix.dtype], *shape, matrix.first, gated, exact)
    scaled = CMatrix(*addresses, ELEMENT_TYPES[matrix.format], *shape, matrix.first, gated, exact)
    scaled.group, scaled.has_zeros = matrix.group, matrix.zeros is not None
    scaled.scale_type = BYTE_SCALE_TYPES.get(matrix.format) or TYPES[matrix.dtype]
    scaled.has_column_scales = matrix.format == "nvfp4"
    return scaled
