"""The GPU's way to draft: compiled passes, overlapped steps, and tokens that stay on the device."""

import pytest
import torch

from bench.gpu.engines import drafts_as_the_reference
from bench.gpu.shapes import DRAFTED

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("name", DRAFTED)
def test_each_step_accepts_what_the_reference_does(interpreted, name):
    assert drafts_as_the_reference(*DRAFTED[name], interpreted(torch.float32))
