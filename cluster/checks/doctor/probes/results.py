"""What probes tell `baton doctor`."""

from msgspec import Struct


class Computed(Struct):
    kernels: str
    error: float | None  # the largest, as a share of the reference's largest value; None for NaN


class Moved(Struct):
    size: int
    seconds: float
    is_intact: bool
    used: list[str]  # the transports that the read took, if UCX tells
    offered: list[str]
