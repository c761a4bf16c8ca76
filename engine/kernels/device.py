"""Moves small tensors to and from the device that a model is on, without waiting for its work."""

import time

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device, into: Tensor | None = None) -> Tensor:
    """From ordinary memory, a copy would first wait for all that the GPU has been given."""
    if device.type == "cuda":
        values = values.pin_memory()  # torch reuses the buffer once the copy has run
    if into is None:
        return values.to(device, non_blocking=True)
    return into[: len(values)].copy_(values, non_blocking=True)


def download(values: Tensor) -> Tensor:
    """The result is there once a `DeviceEvent` made after this call has been reached."""
    return values.to("cpu", non_blocking=True)


class DeviceEvent:
    """The moment at which the device ends all that this thread has given it so far."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """Both must have been reached."""
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1000
        return self._time - earlier._time
