"""Records a forward pass once, like a CUDA graph, so that each step is a single call into C."""

import math
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from engine.kernels.cpu.library import COp


class Recording:
    """Collects operations, and owns the memory that they will write.

    A buffer is handed out again once Python has dropped every tensor that views it. Operations
    are replayed in the order of recording, so what was safe to reuse then is safe in each replay.
    """

    def __init__(self) -> None:
        self.ops: list[COp] = []
        self._buffers: list[Tensor] = []
        self._idle: defaultdict[int, list[Tensor]] = defaultdict(list)

    def empty(self, *shape: int) -> Tensor:
        size = math.prod(shape)
        idle = self._idle[size]
        if not idle:
            self._buffers.append(torch.zeros(size))
            idle.append(self._buffers[-1])
        buffer = idle.pop()
        view: np.ndarray = buffer.numpy().reshape(shape)
        weakref.finalize(view, idle.append, buffer)
        return torch.from_numpy(view)
