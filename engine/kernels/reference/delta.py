"""The gated delta rule in plain torch."""

from engine.kernels.interface.delta import DeltaKernels
from engine.kernels.reference.base import ReferenceRows


class ReferenceDelta(ReferenceRows, DeltaKernels):
    pass
