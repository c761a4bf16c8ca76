"""Mirrors `csrc/cache.h`."""

import ctypes
from ctypes import c_int32, c_int64, c_void_p

from engine.kernels.cpu.structs import fields


class CCache(ctypes.Structure):
    _fields_ = [
        *fields(c_void_p, "pages"),
        *fields(c_int64, "block_bytes head_bytes page_bytes"),
        *fields(c_void_p, "cos_sin query_norm key_norm query_tails keys sinks"),
        *fields(c_int32, "type heads kv_heads head_dim latent dcp dcp_rank hides_first"),
        *fields(c_int32, "rotary_dim window"),
    ]
