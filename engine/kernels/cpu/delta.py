"""The gated delta rule on the C library."""

from engine.kernels.cpu.base import CpuOps
from engine.kernels.interface.delta import DeltaKernels


class CpuDelta(CpuOps, DeltaKernels):
    pass
