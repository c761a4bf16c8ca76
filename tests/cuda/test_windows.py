"""Sliding windows, sinks and partial RoPE in the Triton kernels."""

import pytest
import torch

from bench.gpu.windows import CASES
from engine.kernels.comparison import TOLERANCES, error_of

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(interpreted, name):
    assert error_of(CASES[name], interpreted(torch.float16)) <= TOLERANCES[torch.float16]
