"""Scoring prompts with the CUDA kernels, from the output buffer that all graphs share."""

from array import array

import pytest
import torch
from msgspec.structs import replace

from baton.messages import score_format
from engine.kernels.reference import ReferenceKernels
from engine.runner.model_runner import ModelRunner
from engine.scheduler.plan import Scoring, Span
from tests.support.submits import prompt

pytestmark = pytest.mark.cuda


def test_overlapped_steps_score_as_the_reference_does(interpreted, tiny):
    tokens, found = array("i", prompt(13)), []
    for kernels in (interpreted(torch.float32), ReferenceKernels()):
        runner = ModelRunner(replace(tiny, dtype="float32"), kernels)
        runner.reserve(2, 8)
        steps = []
        for start, end in ((0, 7), (7, 12)):
            scoring = Scoring(start, tokens[start + 1 : end + 1], 2)
            steps.append([Span(tokens[start:end], start, array("i", [1]), None, scoring=scoring)])
        _, *outputs = (runner.step(spans, overlaps=True) for spans in (*steps, None))
        records = b"".join(output.results[0].scores for output in outputs)
        found.append(torch.tensor([*score_format(2).iter_unpack(records)]))
    assert found[0].shape == (12, 6)
    assert torch.allclose(*found, atol=1e-3)
