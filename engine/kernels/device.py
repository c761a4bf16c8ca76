"""Asynchronous copies between the host and the model's device, and events to wait for them."""

import time

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device, into: Tensor | None = None) -> Tensor:
    """Goes through pinned memory, since a pageable copy would wait for all queued GPU work."""
    if device.type == "cuda":
        values = values.pin_memory()  # torch reuses the buffer once the copy has run
    if into is None:
        return values.to(device, non_blocking=True)
    return into[: len(values)].copy_(values, non_blocking=True)


def download(values: Tensor) -> Tensor:
    """The result is valid only after waiting for a `DeviceEvent` created after this call."""
    return values.to("cpu", non_blocking=True)


class DeviceEvent:
    """Marks the end of the work that this thread has queued so far. On a GPU, a CUDA event."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    @property
    def is_done(self) -> bool:
        return not self._event or self._event.query()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """Both events must have completed."""
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._time - earlier._time
