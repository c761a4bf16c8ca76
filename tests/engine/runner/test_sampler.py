from array import array
from concurrent.futures import Future

import pytest
import torch

from baton.messages import Sampling
from engine.kernels.cpu.backend import CpuKernels
from engine.runner.sampler import PendingSample, wait_for_masks
from engine.scheduler.plan import SampleRequest
from engine.scheduler.sequence import Sequence
from tests.support.submits import make_submit


def sample_one(logits, prompt=(), output=(), choice=0, **settings):
    history = array("i", [*prompt, *output])
    sample = SampleRequest(
        Sampling(**{"temperature": 0} | settings), choice, len(history), len(prompt), history
    )
    return PendingSample(CpuKernels(1), torch.tensor([logits]), [sample]).results()[0]


@pytest.mark.parametrize(
    ("history", "settings", "expected"),
    [
        ({"prompt": [0]}, {"repetition_penalty": 1.4}, 0),
        ({"prompt": [0, 0]}, {"repetition_penalty": 1.4}, 0),  # applied once
        ({"prompt": [0]}, {"repetition_penalty": 1.6}, 1),
        ({"prompt": [0]}, {"presence_penalty": 2, "frequency_penalty": 2}, 0),  # only the output
        ({"output": [0, 0]}, {"presence_penalty": 0.9}, 0),
        ({"output": [0]}, {"presence_penalty": 1.1}, 1),
        ({"output": [0]}, {"frequency_penalty": 0.6}, 0),
        ({"output": [0, 0]}, {"frequency_penalty": 0.6}, 1),
        ({}, {"logit_bias": {2: 100.0}}, 2),
        ({}, {"logit_bias": {0: -100.0}}, 1),
        ({}, {"temperature": 1e-44}, 0),
    ],
)
def test_penalties_and_bias(history, settings, expected):
    assert sample_one([3.0, 2.0, -1.0], **history, **settings).tokens == [expected]


def test_the_repetition_penalty_lowers_a_negative_logit_too():
    assert sample_one([-1.0, -1.5], prompt=[0], repetition_penalty=2).tokens == [1]


def test_logprobs_are_those_of_the_model():
    logits = torch.tensor([0.2, 0.7, 0.1]).log().tolist()
    found = sample_one(logits, logprobs=2, logit_bias={2: 50.0}, temperature=0.5).logprobs[0]
    assert found.chosen == pytest.approx(logits[2], abs=1e-6)
    assert [token for token, _ in found.top] == [1, 0]


def test_noise_is_fixed_by_seed_choice_and_position():
    def token(**key):
        return sample_one([0.0] * 50_000, temperature=1, **{"seed": 1} | key).tokens[0]

    assert token() == token()
    assert len({token(), token(seed=2), token(choice=1), token(prompt=[0])}) == 4


def test_a_long_logit_bias_is_not_read_in_every_step_and_adds_the_same_bits():
    def biased(sample):
        PendingSample(kernels, logits := torch.linspace(-9, 9, 2000).view(2, -1), [sample] * 2)
        return logits

    kernels, bias = CpuKernels(1), {token: token / 7 for token in range(3, 900, 2)}
    sampling = Sampling(temperature=0, logit_bias=bias)
    span = Sequence(make_submit("", [1], sampling=sampling), 0, 0, None).advance(1)
    assert not span.sample.sampling.logit_bias
    assert torch.equal(biased(span.sample), biased(SampleRequest(sampling, 0, 1, 1, None)))


def test_a_late_mask_voids_only_its_own_row():
    masks = [Future(), Future(), None]
    masks[1].set_result(bytes([0b100, 0, 0, 0]))
    samples = [SampleRequest(Sampling(logprobs=0), 0, 1, 1, None, object(), m) for m in masks]
    wait_for_masks(samples, torch.device("cpu"), 0.001)
    results = PendingSample(CpuKernels(1), torch.zeros(3, 32), samples).results()
    assert [(r.tokens, len(r.logprobs)) for r in results] == [([], 0), ([2], 1), ([], 0)]
