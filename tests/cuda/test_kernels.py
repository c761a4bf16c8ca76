"""The Triton kernels in Triton's interpreter. Its bfloat16 matmuls are wrong, so none are run."""

from dataclasses import replace

import pytest
import torch

from baton.models.moe import MoEConfig
from bench.gpu import engines
from bench.gpu.cases import CASES
from bench.gpu.shapes import TINY_KIMI, TINY_LLAMA, TINY_QWEN3_5, WITH_STATE
from engine.kernels.comparison import TOLERANCES, Attention, error_of
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.matmul import MoEGate

pytestmark = pytest.mark.cuda
SHARING = "GQA with a shared prefix", "MLA with a shared prefix"
MODELS = pytest.mark.parametrize("config", [TINY_LLAMA, TINY_KIMI], ids=["llama", "kimi"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(interpreted, name, dtype):
    assert error_of(CASES[name], interpreted(dtype)) <= TOLERANCES[dtype]


@pytest.mark.parametrize(
    "name", ["dense matmuls", "GQA", *SHARING, "MLA with dcp 4", "a draft's GQA"]
)
def test_deterministic_kernels_match_the_reference(interpreted, name):
    kernels = interpreted(torch.float32, deterministic=True)
    assert error_of(CASES[name], kernels) <= TOLERANCES[torch.float32]


@pytest.mark.parametrize("name", ["expanded MLA", "expanded MLA in FP8", "expanded MLA with dcp 2"])
def test_a_context_that_does_not_fit_in_the_workspace_takes_several_rounds(interpreted, name):
    from engine.kernels.cuda.launch import Gpu

    keys = 256 * CASES[name].heads.queries * 48 * 2  # 256 expanded keys and values
    kernels = interpreted(torch.float16, gpu=replace(Gpu.current(), workspace_bytes=keys))
    assert error_of(CASES[name], kernels) <= TOLERANCES[torch.float16]


@pytest.mark.parametrize("prefix", [3072, 3104])
def test_the_merge_reads_only_slots_that_attention_wrote(interpreted, monkeypatch, prefix):
    """At 3,072 the second rank's keys end with a range, and the first rank's go one further."""
    from engine.kernels.cuda.attention.softmax import Partials
    from engine.kernels.cuda.launch import Gpu

    empty = Partials.empty
    monkeypatch.setattr(Partials, "empty", lambda *a: Partials(*(x * torch.nan for x in empty(*a))))
    gpu = replace(Gpu.current(), multiprocessors=1)
    case = Attention(Heads(2, 1, 16, 0.5, dcp=2), [(1,)], prefix=prefix)
    kernels = interpreted(torch.float32, gpu=gpu, deterministic=True)
    assert error_of(case, kernels) <= TOLERANCES[torch.float32]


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


@pytest.mark.parametrize("name", WITH_STATE)
def test_overlapped_steps_resume_from_a_checkpoint(interpreted, name):
    assert engines.resumes_from_a_checkpoint(WITH_STATE[name], interpreted(torch.float32))


def test_rejected_drafts_leave_no_trace_in_a_recurrent_state(interpreted):
    assert engines.drafts_as_the_reference(TINY_QWEN3_5, None, interpreted(torch.float32))
