"""Restrictions reach the Triton sampler, also when steps overlap."""

import pytest
import torch
from msgspec.structs import replace

from baton.messages import Sampling
from baton.restrictions import BadWords, Restrictions, ThinkingBudget
from bench.gpu.drive import outputs, random_request, steps
from bench.gpu.shapes import TINY_LLAMA, spec_of
from decode.policy import DecodePolicy
from engine.models.loader.random_weights import RandomWeights
from engine.runner.model_runner import ModelRunner

pytestmark = pytest.mark.cuda


def test_restrictions_hold_in_overlapped_steps(interpreted):
    stop, x, y, close = 200, 33, 70, 131
    restrictions = Restrictions(
        min_tokens=7,
        bad_words=BadWords({x: b"x"}, {b"xx": [x]}),
        thinking_budget=ThinkingBudget(
            tokens=4, begin=None, end=b"]", closing=[close], pieces={close: b"]"}
        ),
    )
    sampling = Sampling(temperature=0.8, logit_bias={stop: 300, x: 200, y: 100})
    submit = replace(
        random_request(0, 5, 12, sampling), stop_tokens=frozenset([stop]), restrictions=restrictions
    )
    kernels, policy = interpreted(torch.float32), DecodePolicy(8, 2, 2)
    runner = ModelRunner(spec_of(TINY_LLAMA, "float32"), kernels, source=RandomWeights())
    runner.reserve(4, policy.step_tokens)
    drawn = outputs(steps(runner, policy, [submit], overlaps=True))
    assert drawn == {"0": [x, x, y, x, close, x, x, stop]}
