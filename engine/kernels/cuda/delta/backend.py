"""The gated delta rule on Triton. The kernels themselves tell short spans from long ones."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cuda.base import CudaOps
from engine.kernels.cuda.delta.chunked import CHUNK, delta_prepare, delta_scan
from engine.kernels.cuda.delta.finish import delta_finish
from engine.kernels.cuda.delta.inputs import LONG_SPAN
from engine.kernels.cuda.delta.recurrent import delta_recurrent
from engine.kernels.cuda.launch import cdiv, padded
from engine.kernels.cuda.stage import DeviceBatch
from engine.kernels.interface.delta import DeltaKernels, DeltaRule, DeltaState

_COLUMNS = 32  # of S, for each program
_RECURRENT_REGISTERS = 168  # so that six programs fit in a multiprocessor, and hide latency
_FINISH_ROWS = 16
_MAX_CHUNKED_WIDTH = 128  # the chunks of wider heads do not fit in shared memory
_FLOAT32_CHUNK_BYTES = 128 << 10  # of shared memory
# A graph does not know how many of its rows are sequences. Programs take turns at them, so that a
# prompt's rows do not each launch programs that have nothing to do.
_SEQUENCES_AT_ONCE = 64


class CudaDelta(CudaOps, DeltaKernels):
    def gated_delta(
        self, qkvz: Tensor, gates: Tensor, rule: DeltaRule, state: DeltaState, batch: Batch
    ) -> Tensor:
        staged, config, rows = self._stage(batch), rule.config, len(qkvz)
        qkvz, gates = qkvz.contiguous(), gates.contiguous()
        out = qkvz.new_empty(rows, config.channels[2])
        (sequences, long_spans), strides = _most_spans(staged), state.matrices.stride()[:2]
        is_exact = self.dtype == torch.float32
        lanes = key_lanes, value_lanes = padded(config.key_dim, 16), padded(config.value_dim, 16)
        has_room = not is_exact or self._gpu.shared_bytes >= _FLOAT32_CHUNK_BYTES
        chunks_fit = has_room and max(lanes) <= _MAX_CHUNKED_WIDTH
        # A chunk's bits depend on where the step begins and ends, and a single token's do not.
        is_chunked = long_spans > 0 and chunks_fit and not self.deterministic
        inputs = qkvz, gates, rule.conv, rule.decay_rates, rule.decay_bias
        spans = staged.starts, staged.positions, staged.slots, staged.settled
        columns = min(_COLUMNS, value_lanes)
        tiles = cdiv(config.value_dim, columns), config.value_heads

        self._gpu.launch(
            delta_recurrent, (*tiles, min(sequences, _SEQUENCES_AT_ONCE)),
            *inputs, *state, out, *spans, sequences, *strides,
            config, key_lanes, columns, is_chunked,
            num_warps=max(2, key_lanes // 64), num_stages=1, maxnreg=_RECURRENT_REGISTERS,
        )  # fmt: skip
        if is_chunked:
            precision = "tf32x3" if is_exact else "tf32"  # of matmuls on float32 tiles
            widths = *config.channels, *[config.value_heads * CHUNK.value] * 2
            prepared = [qkvz.new_empty(rows, width) for width in widths]
            prepared.append(qkvz.new_empty(rows, config.value_heads, dtype=torch.float32))
            self._gpu.launch(
                delta_prepare, (config.value_heads, cdiv(rows, CHUNK.value)),
                *inputs, state.ring, *prepared, staged.sequences, *spans[:3], rows, *strides,
                config, *lanes, precision, num_warps=8, num_stages=1,
            )  # fmt: skip
            # A multiprocessor holds one program of the scan, and a span should need only one wave.
            if tiles[0] > 1 and math.prod(tiles) > self._gpu.multiprocessors:
                columns, tiles = 2 * columns, (cdiv(tiles[0], 2), tiles[1])
            self._gpu.launch(
                delta_scan, (*tiles, long_spans),
                *prepared, state.matrices, out, *spans, sequences, *strides,
                config, key_lanes, columns, precision,
                num_warps=max(4, columns // 8), num_stages=1 if is_exact else 2,
            )  # fmt: skip
        self._gpu.launch(
            delta_finish, (cdiv(rows, _FINISH_ROWS), config.value_heads),
            qkvz, gates, rule.norm.weight, state.ring, state.position, out, staged.sequences,
            *spans, rows, *strides, float(rule.norm.epsilon), config, *lanes, _FINISH_ROWS,
        )  # fmt: skip
        return out


def _most_spans(staged: DeviceBatch) -> tuple[int, int]:
    """Returns how many spans the step may have, and how many long ones."""
    if staged.fixed:  # a graph is replayed for any batch that fits
        return staged.rows, staged.rows // LONG_SPAN.value
    counts = [end - first for first, end in pairwise(staged.batch.starts)]
    return len(counts), sum(count >= LONG_SPAN.value for count in counts)
