"""A CPU roofline: this machine's memory bandwidth and peak FLOP/s, and a model's demands."""

import ctypes
import mmap
import os
import shlex
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from statistics import median

import numpy as np
from msgspec.structs import replace

from baton.blocks import element_bytes
from baton.errors import SetupError
from baton.models.layout import Layout
from baton.rates import pairs
from baton.specs import ModelSpec
from cluster.planning.weight_size import rank_bytes

_BYTES, _ROUNDS = 1 << 30, 10_000_000
_PATTERNS = list(product([1, 2, 4, 8], [512, 1024, 2048]))  # streams per thread, prefetch bytes


def active_bytes(spec: ModelSpec) -> int:
    """Bytes of weights read per token: no vision tower, one embedding, only the chosen experts."""
    shape, gates = replace(spec.architecture, vision=None, tied_embeddings=True), 0
    if experts := shape.experts:
        shape = replace(shape, experts=replace(experts, count=experts.chosen))
        gates = len(experts.layers) * (experts.count - experts.chosen) * shape.hidden_size
    size = rank_bytes(replace(spec, architecture=shape, draft=None), Layout(), 0)
    return size + gates * element_bytes(spec.dtype)


def prompt_flops(spec: ModelSpec, tokens: int) -> float:
    """FLOPs of matmuls and full causal attention. The LM head runs once, and is left out."""
    shape = spec.architecture
    unpacked = replace(shape, quantization=None)
    weights = active_bytes(replace(spec, architecture=unpacked, int8=False))
    weights = weights // element_bytes(spec.dtype) - shape.vocab_size * shape.hidden_size
    widths = 2 * shape.latent.rank + shape.head_dim if shape.latent else 2 * shape.head_dim
    return 2 * (weights * tokens + len(shape.full_layers) * shape.heads * widths * pairs(0, tokens))


class Limits:
    """Bandwidth is measured on huge pages, with the access pattern that is fastest here."""

    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".c"), Path(folder, "limits.so")
            flags = ["-O2", "-march=native", "-shared", "-fPIC", "-o", str(library)]
            compiler = shlex.split(os.environ.get("CC") or "cc")
            try:
                subprocess.run([*compiler, *flags, source], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                raise SetupError(f"Measuring the limits needs a C compiler: {error}") from None
            loops = ctypes.CDLL(str(library))
        self._read, self._multiply = loops.read_memory, loops.multiply
        self._multiply.argtypes = [ctypes.c_size_t, ctypes.c_int]
        self._multiply.restype = ctypes.c_double
        self._read.argtypes = [ctypes.c_size_t] * 4
        memory = mmap.mmap(-1, _BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(memory, np.uint8)
        self._memory.fill(1)
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)
        rounds = [[self._once(*pattern) for pattern in _PATTERNS] for _ in range(7)]
        self._pattern = _PATTERNS[np.median(rounds, axis=0).argmax()]

    def bandwidth(self, passes: int = 25) -> float:
        """In bytes a second."""
        return median(self._once(*self._pattern) for _ in range(passes))

    def flops(self, dtype: str, passes: int = 9) -> float:
        """In operations a second."""

        def once() -> float:
            began, kinds = time.perf_counter(), [dtype == "bfloat16"] * self._threads
            done = sum(self._pool.map(lambda kind: self._multiply(_ROUNDS, kind), kinds))
            return done / (time.perf_counter() - began)

        return median(once() for _ in range(passes))

    def _once(self, streams: int, ahead: int) -> float:
        share = _BYTES // self._threads // 4096 * 4096
        length = share // streams - 4160  # the offset keeps streams in different cache sets
        starts = [self._memory.ctypes.data + index * share for index in range(self._threads)]
        began = time.perf_counter()
        list(self._pool.map(lambda start: self._read(start, length, streams, ahead), starts))
        return length * streams * self._threads / (time.perf_counter() - began)
