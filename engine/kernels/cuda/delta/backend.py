"""The gated delta rule on Triton."""

from engine.kernels.cuda.base import CudaOps
from engine.kernels.interface.delta import DeltaKernels


class CudaDelta(CudaOps, DeltaKernels):
    pass
