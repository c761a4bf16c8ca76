"""The gated delta rule on the C library."""

from ctypes import Structure, c_float, c_int32, c_int64, c_void_p

from torch import Tensor

from engine.kernels.batch import Batch
from engine.kernels.cpu.base import CpuOps, address, c_batch
from engine.kernels.cpu.packing import TYPES
from engine.kernels.cpu.structs import fields
from engine.kernels.interface.delta import L2_EPSILON, DeltaKernels, DeltaRule, DeltaState

_SIZES = "key_heads group key_dim value_dim conv_width ring_tokens ring_width"


class CDelta(Structure):
    _fields_ = [
        *fields(c_void_p, "gates conv decay_rates decay_bias norm matrices ring position"),
        *fields(c_int64, "slot_bytes head_bytes"),
        *fields(c_int32, f"type {_SIZES}"),
        *fields(c_float, "l2_epsilon"),
    ]


class CpuDelta(CpuOps, DeltaKernels):
    def gated_delta(
        self, qkvz: Tensor, gates: Tensor, rule: DeltaRule, state: DeltaState, batch: Batch
    ) -> Tensor:
        params = CDelta(
            *map(address, (gates, rule.conv, rule.decay_rates, rule.decay_bias, rule.norm.weight)),
            *(part.data_ptr() for part in state),
            *(stride * state.matrices.itemsize for stride in state.matrices.stride()[:2]),
            TYPES[rule.dtype],
            *(getattr(rule.config, name) for name in _SIZES.split()),
            L2_EPSILON,
        )
        run, commit = self._named("delta", params), self._named("delta_commit", params)
        run.epsilon = rule.norm.epsilon
        out = self._apply(run, rule.config.channels[2], qkvz, batch)
        commit.x, commit.inputs = run.x, run.inputs
        self._run(commit, c_batch(batch))
        return out
