"""Finds the compiled kernels that suit this machine, and calls them. ctypes releases the GIL."""

import ctypes
import weakref
from ctypes import c_float, c_int, c_int32, c_uint32, c_void_p
from enum import IntEnum
from pathlib import Path

from baton.errors import SetupError
from engine.kernels.cpu.build import LIBRARIES, VARIANTS
from engine.kernels.cpu.cache import CCache
from engine.kernels.cpu.structs import fields

STACK_BYTES = 8 << 20  # the calling thread needs this too, since it also runs tasks


class Kind(IntEnum):
    """This enum and the structures below mirror `csrc/ops.h`."""

    EMBED = 0
    ROPE_COS_SIN = 1
    RMS_NORM = 2
    LINEAR = 3
    STORE_KV = 4
    STORE_MLA = 5
    ATTENTION = 6
    SAMPLE = 7
    SELECT_EXPERTS = 8
    GROUP_BY_EXPERT = 9
    EXPERT_LINEAR = 10
    SUM_EXPERTS = 11
    PARTIAL_ATTENTION = 12
    MERGE_PARTIALS = 13
    COPY = 14
    SIGMOID_GATE = 15
    NAMED = 16


class CMatrix(ctypes.Structure):
    _fields_ = [
        *fields(c_void_p, "data scales bias"),
        *fields(c_int32, "type count depth width first gated exact"),
        *fields(c_int32, "group scale_type has_zeros has_column_scales"),
        *fields(c_float, "swiglu_alpha swiglu_limit"),
    ]


class CRouting(ctypes.Structure):
    _fields_ = [
        *fields(c_void_p, "bias routes jobs"),
        *fields(c_int32, "top_k groups top_groups normalize"),
    ]


class COp(ctypes.Structure):
    _fields_ = [
        *fields(c_int32, "kind inputs outputs"),
        *fields(c_float, "epsilon scale"),
        *fields(c_void_p, "x out weight residual kernel"),
        ("matrix", CMatrix),
        ("cache", CCache),
        ("routing", CRouting),
    ]


class CBatch(ctypes.Structure):
    _fields_ = [
        *fields(c_int32, "num_tokens sequences"),
        *fields(c_void_p, "tokens positions query_starts"),
        *fields(c_void_p, "block_tables block_table_starts unwritten slots settled features"),
    ]


class CSampleParams(ctypes.Structure):
    _fields_ = [
        *fields(c_float, "temperature top_p min_p"),
        *fields(c_int32, "top_k"),
        *fields(c_uint32, "key_low key_high"),
        ("mask", ctypes.c_char_p),
    ]


def runnable_variants() -> list[Path]:
    """The libraries that this machine can run, the fastest last."""
    portable = LIBRARIES / "portable.so"
    if not portable.exists():
        raise SetupError(f"The CPU kernels are not built ({portable} is missing). Reinstall Baton.")
    count = ctypes.CDLL(str(portable)).baton_runnable_variants()
    return [LIBRARIES / f"{name}.so" for name in list(VARIANTS)[:count]]


class Library:
    """One compiled variant of the kernels and its thread pool. Calls must not overlap."""

    def __init__(self, path: Path, threads: int) -> None:
        library = ctypes.CDLL(str(path))
        library.baton_thread_pool_new.restype = c_void_p
        library.baton_thread_pool_free.argtypes = [c_void_p]
        library.baton_run.argtypes = [c_void_p, c_void_p, c_int, c_void_p]
        library.baton_run.restype = None
        self._library, self._run = library, library.baton_run
        self._pool = library.baton_thread_pool_new(threads)
        if not self._pool:
            raise MemoryError("no memory for the kernels' threads")
        # The pool is not freed at exit, when another thread may still be inside a call.
        weakref.finalize(self, library.baton_thread_pool_free, self._pool).atexit = False

    def kernel(self, name: str) -> int:
        """The address of the `Kernel` that the library exports as `baton_<name>`."""
        return ctypes.addressof(c_void_p.in_dll(self._library, f"baton_{name}"))

    def run(self, ops: "COp | ctypes.Array[COp]", batch: CBatch) -> None:
        count = ctypes.sizeof(ops) // ctypes.sizeof(COp)
        self._run(self._pool, ctypes.addressof(ops), count, ctypes.addressof(batch))
