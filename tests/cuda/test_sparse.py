"""Sparse MLA's Triton kernels: in the interpreter, and compiled at the real models' shapes."""

from dataclasses import replace

import pytest
import torch

from baton.models.layout import Layout
from bench.gpu import engines
from bench.gpu.shapes import TINY_GLM
from bench.gpu.sparse import CASES
from cluster.config import Model
from cluster.planning.models import resolve_model
from engine.kernels.batch import Batch
from engine.kernels.comparison import TOLERANCES, error_of
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.sparse import Indexer
from engine.runner.model_runner import ModelRunner
from tests.support import compiling
from tests.support.dsa import write_glm
from tests.support.dsa_configs import DEEPSEEK_V32, GLM_5
from tests.support.submits import prompt

pytestmark = pytest.mark.cuda
_ONE_LAYER = {"num_hidden_layers": 1, "num_nextn_predict_layers": 0}
_PLAIN = {"fp8_rows": (), "deterministic": (False,)}
GLM_TP8 = compiling.Model(GLM_5 | _ONE_LAYER, Layout(tp=8), None, (1, 2048), (1,), (False,))
V32_DCP8 = compiling.Model(DEEPSEEK_V32 | _ONE_LAYER, Layout(tp=8, dcp=8), rows=(1,), **_PLAIN)


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(interpreted, name):
    assert error_of(CASES[name], interpreted(torch.float16)) <= TOLERANCES[torch.float16]


@pytest.mark.parametrize("name", ["sparse MLA with dcp 2", "sparse MLA with many chosen"])
def test_deterministic_kernels_match_the_reference_in_float32(interpreted, name):
    kernels = interpreted(torch.float32, deterministic=True)
    assert error_of(CASES[name], kernels) <= TOLERANCES[torch.float32]


def test_scores_that_do_not_fit_in_the_workspace_take_several_rounds(interpreted):
    from engine.kernels.cuda.launch import Gpu

    gpu = replace(Gpu.current(), workspace_bytes=3000)  # which holds five rows
    kernels = interpreted(torch.float16, gpu=gpu)
    assert error_of(CASES["sparse MLA"], kernels) <= TOLERANCES[torch.float16]


@pytest.mark.parametrize("pattern", ["equal", "rising", "periodic"])
def test_the_top_k_is_exact_where_the_lower_bound_thins_nothing(interpreted, pattern):
    """With a period of one tile, the best scores share few lanes, so the buffer overflows."""
    positions = torch.arange(320)
    scores = {
        "equal": torch.zeros(320),
        "rising": positions - 400.0,
        "periodic": (positions % 16 < 3) * (positions % 37 + 1.0),
    }[pattern]
    # Each score is the difference of two heads, which each read one element of the key.
    pool = torch.zeros(20, 1, 1, 16, 16)
    pool[..., 0], pool[..., 1] = scores.view(20, 1, 1, 16), -scores.view(20, 1, 1, 16)
    queries, weights = torch.eye(2, 16).flatten().repeat(3, 1), torch.tensor([[1.0, -1.0]] * 3)
    indexer = Indexer(Heads(2, 1, 16, 1), torch.zeros(16), 5, 320)
    kernels, batch = interpreted(torch.float32), Batch.of([([0] * 3, 317, range(20))])
    candidates = kernels.find_candidates(queries, weights, indexer, pool, batch)
    for seen, chosen in enumerate(kernels.keep_best(candidates, indexer, batch), 318):
        best = scores[:seen].sort(descending=True, stable=True).indices[:5]
        assert chosen.tolist() == sorted(best.tolist())


@torch.no_grad()
def test_steps_through_fixed_buffers_match_transformers(interpreted, tmp_path):
    """Three tokens are padded to four, and the graph's context grows from step to step."""
    from transformers import AutoModelForCausalLM

    tokens, folder = prompt(24), write_glm(tmp_path, ["full", "shared"])
    runner = ModelRunner(resolve_model(Model(source=str(folder))), interpreted(torch.float32))
    runner.reserve(4, 4)
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0]
    for start, end in ((0, 4), (4, 19), (19, 22), (22, 23), (23, 24)):
        batch = Batch.of([(tokens[start:end], start, [3, 1])])
        ours = runner.compute(batch, list(range(end - start)))
        assert (ours - expected[start:end]).abs().max() < 2e-4


def test_the_mtp_layer_drafts_as_the_reference_does(interpreted):
    assert engines.drafts_as_the_reference(TINY_GLM, None, interpreted(torch.float32))


@pytest.mark.parametrize(
    ("capability", "model"),
    [*((own, "GLM_TP8") for own in compiling.CAPABILITIES), (90, "V32_DCP8")],
)
def test_the_kernels_compile_at_real_shapes_within_shared_memory(capability, model):
    names = compiling.compiled_kernels(
        capability, f"tests.cuda.test_sparse:{model}", only=["sparse"]
    )
    assert names == {"_store_index", "_score", "_find_candidates", "_keep_best", "_attend_chosen"}
