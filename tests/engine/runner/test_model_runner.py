"""A step that samples nothing stops at the last layer's KV write."""

from array import array

import pytest
import torch

from baton.blocks import blocks_for
from bench.gpu.shapes import TINY_KIMI, TINY_LLAMA, spec_of
from engine.kernels.cpu.backend import CpuKernels
from engine.runner.model_runner import ModelRunner
from engine.scheduler.plan import Span


class Counting(CpuKernels):
    attended = 0

    def attend(self, *inputs):
        self.attended += 1
        return super().attend(*inputs)


@pytest.mark.parametrize("config", [TINY_LLAMA, TINY_KIMI], ids=["llama", "kimi"])
@pytest.mark.parametrize(("generates", "tokens"), [(False, 40), (True, 800)])
def test_the_kv_is_the_same_without_the_last_layers_attention(config, generates, tokens):
    blocks = blocks_for(tokens)
    span = Span(array("i", [7, 8] * (tokens // 2)), 0, array("i", range(1, blocks + 1)), None)
    whole, short = (
        ModelRunner(spec_of(config), Counting(1), generates=flag) for flag in (True, generates)
    )
    for runner in (whole, short):
        runner.attach_pool(blocks)
    whole.logits(span)
    short.run([span])
    assert (whole.kernels.attended, short.kernels.attended) == (2, 1)
    assert torch.equal(*(torch.from_dlpack(runner.memory.blocks) for runner in (whole, short)))
