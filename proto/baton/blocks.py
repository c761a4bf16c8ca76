"""The units of the two caches: a block of KV, and the state of window and recurrent layers."""

from typing import Literal

BLOCK_TOKENS = 16
CHECKPOINT_BLOCKS = 4  # a state is cached only at the end of every fourth block
CHECKPOINT_TOKENS = CHECKPOINT_BLOCKS * BLOCK_TOKENS
# A state can be rewound by this many tokens, so rejected draft tokens leave no trace in it.
UNSETTLED_TOKENS = 16
MAX_STATE_DRAFTS = UNSETTLED_TOKENS // 2 - 1  # with overlap, two steps are unsettled at once

DType = Literal["bfloat16", "float16", "float32"]


KVType = DType | Literal["float8_e4m3fn"]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def element_bytes(dtype: KVType) -> int:
    return {"float32": 4, "float8_e4m3fn": 1}.get(dtype, 2)
