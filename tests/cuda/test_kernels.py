"""The Triton kernels in its interpreter, whose bfloat16 products are wrong."""

import pytest
import torch

from bench.gpu import engines
from bench.gpu.cases import CASES, TOLERANCES, error_of
from bench.gpu.shapes import TINY_KIMI, TINY_LLAMA

pytestmark = pytest.mark.cuda
MODELS = pytest.mark.parametrize("config", [TINY_LLAMA, TINY_KIMI], ids=["llama", "kimi"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(interpreted, name, dtype):
    assert error_of(CASES[name], interpreted(dtype)) <= TOLERANCES[dtype]


@MODELS
def test_the_engine_generates_the_references_tokens(interpreted, config):
    assert engines.gives_the_references_tokens(config, interpreted(torch.float32))


@MODELS
def test_a_step_through_fixed_buffers_equals_a_plain_one(interpreted, config):
    assert engines.graphs_equal_eager(config, interpreted(torch.float16))
