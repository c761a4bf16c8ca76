"""The Triton kernels in Triton's interpreter. Its bfloat16 matmuls are wrong, so none are run."""

import pytest
import torch

from baton.models.architecture import MoEConfig
from bench.gpu import engines
from bench.gpu.cases import CASES, TOLERANCES, error_of
from bench.gpu.shapes import TINY_KIMI, TINY_LLAMA
from engine.kernels.interface import MoEGate

pytestmark = pytest.mark.cuda
MODELS = pytest.mark.parametrize("config", [TINY_LLAMA, TINY_KIMI], ids=["llama", "kimi"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(interpreted, name, dtype):
    assert error_of(CASES[name], interpreted(dtype)) <= TOLERANCES[dtype]


def test_padding_chooses_no_expert(interpreted):
    ops, config = interpreted(torch.float32), MoEConfig(layers=(), count=4, chosen=2, size=1)
    x = torch.zeros(3, 1100)
    x[1, 0] = x[2, -1] = 1  # the gate ignores the last column
    gate = torch.zeros(4, 1100)
    gate[:, 0] = torch.arange(4)
    routes = ops.select_experts(x, MoEGate(config, ops.pack(gate), None))
    assert routes[:, :2].tolist() == [[-1, -1], [2, 3], [0, 1]]


@MODELS
def test_the_engine_generates_the_references_tokens(interpreted, config):
    assert engines.gives_the_references_tokens(config, interpreted(torch.float32))


@MODELS
def test_a_step_through_fixed_buffers_equals_a_plain_one(interpreted, config):
    assert engines.graphs_equal_eager(config, interpreted(torch.float16))
