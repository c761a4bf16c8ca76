"""Finds the compiled kernels that suit this machine, and calls them. ctypes releases the GIL."""

import ctypes
import weakref
from ctypes import c_float, c_int, c_int32, c_int64, c_uint32, c_void_p
from enum import IntEnum
from pathlib import Path

from baton.errors import SetupError
from engine.kernels.cpu.build import LIBRARIES, VARIANTS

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


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class CMatrix(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "data scales bias"),
        *_fields(c_int32, "type count depth width first gated exact"),
    ]


class CCache(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "pages"),
        *_fields(c_int64, "block_bytes head_bytes page_bytes"),
        *_fields(c_void_p, "cos_sin query_norm key_norm query_tails keys"),
        *_fields(c_int32, "type heads kv_heads head_dim latent dcp dcp_rank hides_first"),
    ]


class CRouting(ctypes.Structure):
    _fields_ = [
        *_fields(c_void_p, "bias routes jobs"),
        *_fields(c_int32, "top_k groups top_groups normalize"),
    ]


class COp(ctypes.Structure):
    _fields_ = [
        *_fields(c_int32, "kind inputs outputs"),
        *_fields(c_float, "epsilon scale"),
        *_fields(c_void_p, "x out weight residual"),
        ("matrix", CMatrix),
        ("cache", CCache),
        ("routing", CRouting),
    ]


class CBatch(ctypes.Structure):
    _fields_ = [
        *_fields(c_int32, "num_tokens sequences"),
        *_fields(c_void_p, "tokens positions query_starts"),
        *_fields(c_void_p, "block_tables block_table_starts unwritten features"),
    ]


class CSampleParams(ctypes.Structure):
    _fields_ = [
        *_fields(c_float, "temperature top_p min_p"),
        *_fields(c_int32, "top_k"),
        *_fields(c_uint32, "key_low key_high"),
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
        self._run = library.baton_run
        self._pool = library.baton_thread_pool_new(threads)
        if not self._pool:
            raise MemoryError("no memory for the kernels' threads")
        # The pool is not freed at exit, when another thread may still be inside a call.
        weakref.finalize(self, library.baton_thread_pool_free, self._pool).atexit = False

    def run(self, ops: "COp | ctypes.Array[COp]", batch: CBatch) -> None:
        count = ctypes.sizeof(ops) // ctypes.sizeof(COp)
        self._run(self._pool, ctypes.addressof(ops), count, ctypes.addressof(batch))
