"""How fast this machine's cores can read memory, which bounds one stream's speed."""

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

_BYTES = 1 << 30
_PATTERNS = list(product([1, 2, 4, 8], [512, 1024, 2048]))  # streams a thread, and bytes ahead


class Bandwidth:
    """Uses huge pages, and whichever access pattern is fastest here."""

    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".c"), Path(folder, "bandwidth.so")
            flags = ["-O2", "-march=native", "-shared", "-fPIC", "-o", str(library)]
            subprocess.run([*shlex.split(os.environ.get("CC") or "cc"), *flags, source], check=True)
            self._read = ctypes.CDLL(str(library)).read_memory
        self._read.argtypes = [ctypes.c_size_t] * 4
        memory = mmap.mmap(-1, _BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(memory, np.uint8)
        self._memory.fill(1)
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)
        rounds = [[self._once(*pattern) for pattern in _PATTERNS] for _ in range(7)]
        self._pattern = _PATTERNS[np.median(rounds, axis=0).argmax()]

    def measure(self, passes: int = 25) -> float:
        """In bytes a second."""
        return median(self._once(*self._pattern) for _ in range(passes))

    def _once(self, streams: int, ahead: int) -> float:
        share = _BYTES // self._threads // 4096 * 4096
        length = share // streams - 4160  # so that the streams do not meet in one cache set
        starts = [self._memory.ctypes.data + index * share for index in range(self._threads)]
        began = time.perf_counter()
        list(self._pool.map(lambda start: self._read(start, length, streams, ahead), starts))
        return length * streams * self._threads / (time.perf_counter() - began)
