"""Checks and times one Gated DeltaNet layer's kernels, at the shapes of Qwen3.5 to 3.8."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton.blocks import blocks_for
from baton.models.delta import DeltaConfig
from bench.gpu.results import Result
from bench.gpu.timing import Limits, Seconds, device_seconds, normal
from engine.kernels.batch import Batch
from engine.kernels.comparison import Case, Side
from engine.kernels.delta_comparison import GatedDelta, random_rule, state_pool
from engine.kernels.interface.delta import DeltaState


def heads(keys: int, values: int, key_dim: int, value_dim: int, conv_width: int = 4) -> DeltaConfig:
    widths = {"key_dim": key_dim, "value_dim": value_dim, "conv_width": conv_width}
    return DeltaConfig(layers=(), key_heads=keys, value_heads=values, **widths)


QWEN_27B, QWEN_397B_TP8 = heads(16, 48, 128, 128), heads(2, 8, 128, 128)
# Spans that begin and end before, on and after the edges of chunks, between short ones.
_PROMPTS = (64, 1, 33, 0), (65, 0, 0, 140), (1, 63, 32, 0)
_LONG = (1100, 1, 70, 5), (1, 1, 1, 1), (4, 300, 31, 0), (1, 0, 0, 0)

CASES: dict[str, Case] = {
    "delta rule, decodes": GatedDelta(heads(2, 4, 16, 16), [(2, 1), (1, 1), (0, 1)]),
    "delta rule, rejected drafts": GatedDelta(heads(1, 1, 32, 64), [(20,), (4,), (1,)], 16, 3),
    "delta rule, prompts": GatedDelta(heads(2, 4, 16, 16), _PROMPTS),
    "delta rule, prompts with drafts": GatedDelta(heads(1, 1, 32, 64, 3), [(70,), (77,)], 12, 9),
    "delta rule, odd heads": GatedDelta(heads(1, 2, 12, 69), [(34, 1), (1, 0)]),
    "delta rule, wide heads": GatedDelta(heads(1, 1, 200, 8), [(2,), (1,)]),
    "delta rule, past 2^31 elements": GatedDelta(
        heads(1, 1, 16, 16), [(33, 1), (1, 1)], first_element=2**31
    ),
}
LARGE_CASES: dict[str, Case] = {
    "Qwen3.8-27B's delta rule": GatedDelta(QWEN_27B, _LONG),
    "Qwen3.5-397B's delta rule at tp 8, with drafts": GatedDelta(QWEN_397B_TP8, _LONG, 16, 2),
    "the delta rule for 200 sequences": GatedDelta(QWEN_397B_TP8, [[3] * 200, [1] * 200], 3, 1),
}
# Sequences, and each one's new tokens.
_LOADS = (1, 1), (64, 1), (256, 1), (64, 4), (1, 512), (1, 8192)
_POOL_BYTES = 256 << 20  # the least that a timing's layers keep, to overflow the L2 cache


def measure(limits: Limits) -> Iterator[Result]:
    for name, config in (("Qwen3.8-27B", QWEN_27B), ("Qwen3.5-397B at tp 8", QWEN_397B_TP8)):
        for sequences, tokens in _LOADS:
            title = f"delta rule of {name}, {sequences} x {tokens} tokens"
            yield _time(limits, title, config, sequences, tokens)


def _time(limits: Limits, name: str, config: DeltaConfig, sequences: int, tokens: int) -> Result:
    """The limit counts reading and writing S, the inputs and the outputs."""
    # Tests import the cases before they have turned on Triton's interpreter.
    from engine.kernels.cuda.backend import CudaKernels

    ops, start = CudaKernels(torch.bfloat16), 1024
    rule = random_rule(Side(ops, ops.dtype, ops.device), config)
    batch = Batch.of([([0] * tokens, start, [0] * blocks_for(start + tokens))] * sequences)
    for index in range(sequences):
        batch.slots[index] = index
    rows, values = batch.num_tokens, config.channels[2]
    qkvz, gates = normal(rows, sum(config.channels) + values), normal(rows, 2 * config.value_heads)
    state_bytes = 4 * sequences * config.key_heads * config.matrix_floats
    pool = state_pool(rule, sequences, min(_POOL_BYTES // state_bytes + 1, 64)).zero_()
    states = [DeltaState.of(layer, rule) for layer in pool.unbind(2)]
    # Every repeat must find S a token before the span, as a decode does.
    positions = DeltaState.of(pool.flatten(1, 2), rule).position

    def run_layers() -> Tensor:
        for state in states:
            ops.gated_delta(qkvz, gates, rule, state, batch)
        return positions.fill_(start - 1)

    seconds = Seconds(*(time / len(states) for time in device_seconds([run_layers])))
    return limits.compare(name, seconds, size=2 * state_bytes + qkvz.nbytes + 2 * rows * values)
