"""Checks from a test that kernels compile for a GPU. `compiler.py` does the work, in a child."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from baton.models.layout import Layout

# The multiprocessors and shared memory of an A100, an L40S, an H100 and a B200.
GPUS = {80: (108, 163 << 10), 89: (142, 99 << 10), 90: (132, 227 << 10), 100: (148, 227 << 10)}
CAPABILITIES = 80, 90, 100
_TENSOR_MEMORY = 512  # Blackwell's columns


class Model(NamedTuple):
    """A model whose first rank runs steps, on tensors that have no memory."""

    config: dict
    layout: Layout = Layout()
    eagle: str | None = None  # the class of an EAGLE-3 draft
    rows: Sequence[int] = tuple(1 << power for power in range(14))  # one sequence's new tokens
    fp8_rows: Sequence[int] = (1, 40, 2048)  # the same, with FP8 KV
    deterministic: Sequence[bool] = (False, True)


def compiled_kernels(capability, target, only=()):
    """Returns the names of the kernels that `target` launches, which must fit in shared memory.

    `target` is "module:NAME", for a `Model` or for a function that launches kernels on a `Gpu`.
    Compiling is slow, so `only` may list the modules or packages whose kernels are wanted, such as
    "attention" for `engine.kernels.cuda.attention`.
    """
    command = [sys.executable, "-m", "tests.support.compiler", str(capability), target, *only]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    binaries = json.loads(subprocess.check_output(command, env=environment))
    too_large = [own for own in binaries if own[1] > GPUS[capability][1] or own[2] > _TENSOR_MEMORY]
    assert too_large == [], f"(kernel, shared memory, tensor memory columns): {too_large}"
    return {name for name, *_ in binaries}
