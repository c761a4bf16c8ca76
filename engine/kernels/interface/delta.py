"""The kernels of the gated delta rule."""

from typing import Protocol

from engine.kernels.interface.base import RowKernels


class DeltaKernels(RowKernels, Protocol):
    pass
