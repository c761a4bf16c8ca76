"""Test cases for sliding windows, sinks and partial RoPE."""

from typing import Any

from engine.kernels.comparison import Case
from engine.kernels.interface.attention import Heads
from engine.kernels.window_cases import AttentionWithSinks, Window


def _heads(queries: int, keys: int, width: int, window: int = 0, **more: Any) -> Heads:
    return Heads(queries, keys, width, 2 * width**-0.5, window=window)._replace(**more)


# Spans that are short, long and longer than the ring, and the longest way back.
_RAGGED = (70, 15, 1, 0), (1, 17, 1, 18), (-16, 5, 0, 1), (3, 0, 49, -16), (1, 1, -15, 1)
_LONG = (2047, 1, 5000), (1, 1, 1), (300, 5, -16), (0, 0, 1)
GPT_OSS, MISTRAL = _heads(64, 8, 64, 128), _heads(32, 8, 128, 4096)
_PAIR, _SHARING = _heads(2, 1, 16), [(1, 1, 3, 1, 40)]

CASES: dict[str, Case] = {
    "a window": Window(_heads(6, 2, 32, 32), _RAGGED),
    "a window with sinks and odd heads": Window(_heads(2, 2, 6, 21), _RAGGED, sinks=True),
    "a window of one token": Window(_heads(2, 1, 16, 1), [(20, 2), (1, -1)]),
    "a window with split keys": Window(
        _heads(2, 1, 16, 520), [(560, 3), (1, 1), (20, 2), (-16, 0)], sinks=True
    ),
    "partial RoPE": Window(_heads(2, 1, 24, 16, rotary_dim=6), [(20, 2), (1, 1)], normed=True),
    "no RoPE": Window(_heads(2, 1, 16, 16, rotary_dim=0), [(20, 2), (1, 1)]),
    "sinks": AttentionWithSinks(_heads(6, 2, 16), [(70, 2), (1, 1), (1, 0)]),
    "sinks with FP8 KV": AttentionWithSinks(_PAIR, [(20, 1)], prefix=208, fp8=True),
    "sinks with a shared prefix": AttentionWithSinks(_PAIR, _SHARING, prefix=1104),
    "sinks with dcp 2": AttentionWithSinks(_heads(2, 1, 16, dcp=2), [(14, 3), (4, 1)]),
    "sinks in unpaged attention": AttentionWithSinks(_PAIR, [(2, 1030)], prefix=48),
}
# These would take the interpreter too long.
LARGE_CASES: dict[str, Case] = {
    "gpt-oss's window": Window(GPT_OSS, _LONG, sinks=True),
    "gpt-oss's full attention": AttentionWithSinks(
        GPT_OSS._replace(window=0), [(2100, 1, 1, 4), (1, 1, 1, 1)], prefix=60_000
    ),
    "Mistral's window": Window(MISTRAL, _LONG),
    "partial RoPE at Qwen3.5's width": Window(
        _heads(24, 4, 256, 1024, rotary_dim=64), _LONG, normed=True
    ),
}
