"""The results that probe processes return to `baton doctor`."""

from msgspec import Struct


class KernelResult(Struct):
    kernels: str
    error: float | None  # max absolute error over the reference's max value; None for NaN


class TransferResult(Struct):
    size: int
    seconds: float
    is_intact: bool
    used: list[str]  # the transports that the read used, if UCX reports them
    offered: list[str]
