"""GLM-5 and DeepSeek-V3.2: tiny ones against transformers, with contexts far past `index_topk`."""

import json
import shutil
from functools import cache

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from baton.models.layout import Layout
from bench.quantize import quantize
from cluster.config import Model
from cluster.planning.models import resolve_model
from engine.kernels.batch import Batch
from engine.kernels.reference import ReferenceKernels
from engine.runner.model_runner import ModelRunner
from tests.support.dsa import mtp_guesses, write_deepseek_v32, write_glm
from tests.support.guessing import Pair, guess_on_ranks
from tests.support.ranks import load_ranks, logits_of, teacher_force
from tests.support.submits import prompt

TOKENS = prompt(130)
WRITERS = {"glm": write_glm, "v32": write_deepseek_v32}
FAMILIES = pytest.mark.parametrize("family", WRITERS)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: WRITERS[family](tmp_path_factory.mktemp(family)))


def spec_of(folder, **options):
    return resolve_model(Model(source=str(folder), **options))


def with_mtp(folder):
    spec = spec_of(folder, draft="mtp", dtype="float32")
    return replace(spec, draft=replace(spec.draft, int8=False))


@cache
@torch.no_grad()
def oracle_logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([TOKENS])).logits[0]


def with_config(folder, copy, **changes):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | changes))
    return copy


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("glm", Layout()),
        ("glm", Layout(tp=2)),
        ("glm", Layout(tp=4, dcp=2, ep=2)),
        ("v32", Layout()),
        ("v32", Layout(tp=2, dcp=2)),
    ],
    ids=str,
)
def test_logits_match_transformers(folder_of, family, layout):
    ours = logits_of(spec_of(folder_of(family)), TOKENS, layout=layout)
    assert (ours - oracle_logits(folder_of(family))).abs().max() < 2e-4


def test_a_worker_that_shares_its_experts_runs_empty_steps(folder_of):
    layout, expected = Layout(dp=2, ep=2), oracle_logits(folder_of("glm"))
    runners = load_ranks(spec_of(folder_of("glm")), layout)
    for ours in teacher_force(runners, layout, [(TOKENS, ()), (TOKENS[:30], ())]):
        assert (ours - expected[: len(ours)]).abs().max() < 2e-4


@FAMILIES
def test_the_reference_kernels_give_the_same(folder_of, family):
    runner = ModelRunner(spec_of(folder_of(family)), ReferenceKernels())
    runner.reserve(40, 100)
    (ours,) = teacher_force([runner], Layout(), [(TOKENS, ())])
    assert (ours - oracle_logits(folder_of(family))).abs().max() < 2e-4


def test_the_choice_matters_only_past_index_topk(folder_of, tmp_path):
    dense = logits_of(spec_of(with_config(folder_of("glm"), tmp_path, index_topk=200)), TOKENS)
    errors = (dense - oracle_logits(folder_of("glm"))).abs().amax(1)
    assert errors[:12].max() < 2e-4 < 0.1 < errors[20:].min()


def test_a_layer_that_has_an_indexer_can_be_told_to_share(folder_of, tmp_path):
    keys = {"indexer_types": None, "index_topk_pattern": "FSSS"}
    folder = with_config(folder_of("glm"), tmp_path, **keys)
    assert (logits_of(spec_of(folder), TOKENS) - oracle_logits(folder)).abs().max() < 2e-4


@pytest.mark.parametrize(("family", "form"), [("glm", "fp8-block"), ("v32", "fp8-block-ue8m0")])
def test_the_published_fp8_form_matches_its_dequantized_weights(folder_of, tmp_path, family, form):
    folder, rounded = tmp_path / "fp8", tmp_path / "rounded"
    quantize(folder_of(family), folder, form, rounded)
    names = {name for path in folder.glob("*.safetensors") for name in load_file(path)}
    for name in ("indexer.wq_b", "indexer.wk", "kv_b_proj"):
        assert f"model.layers.2.self_attn.{name}.weight_scale_inv" in names
    ours = logits_of(spec_of(folder, dtype="float32"), TOKENS, layout=Layout(tp=2))
    assert (ours - oracle_logits(rounded)).abs().max() < 2e-4
    guesses = Pair(with_mtp(folder)).guess(TOKENS[:50])
    assert (guesses - mtp_guesses(rounded, TOKENS[:50])).abs().max() < 2e-4


def test_no_input_saturates_the_indexers_fp8_keys(folder_of):
    spec = replace(with_mtp(folder_of("glm")), fp8_kv=True)
    kernels = ReferenceKernels()
    indexer = Pair(spec, kernels).target.layers[0].attention.indexer.indexer
    # A LayerNorm's output is largest where one input stands out. RoPE then mixes it with another.
    keys = torch.cat([torch.eye(32), -torch.eye(32)]) * 100
    pool, cos_sin = torch.zeros(5, 1, 1, 16, 32), torch.full((64, 16), 0.5**0.5)
    batch = Batch.of([([0] * 64, 0, range(1, 5))])
    kernels.store_index(torch.zeros(64, 16 * 32), keys, cos_sin, indexer, pool, batch)
    assert 448 / 8 < pool.abs().max() <= 448


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_bits_do_not_depend_on_the_chunks_or_on_the_batch(folder_of, dtype):
    (runner,) = load_ranks(spec_of(folder_of("glm"), dtype=dtype), Layout())

    def run(first_block, cuts, company=()):
        table, rows = range(first_block, first_block + 7), []
        for start, end in zip([0, *cuts], cuts, strict=False):
            batch = Batch.of([*company, (TOKENS[start:end], start, table)])
            own = range(batch.num_tokens - end + start, batch.num_tokens)
            rows.append(runner.compute(batch, list(own)).clone())
        return torch.cat(rows)

    whole = run(1, [100])
    assert torch.equal(run(11, [1, 12, 13, 47, 48, 99, 100], [(prompt(20, 1), 0, [30, 31])]), whole)
    # A cached token that runs again reads its keys, and must not write them.
    before = torch.from_dlpack(runner.memory.blocks).clone()
    batch = Batch.of([([TOKENS[95] ^ 1], 95, range(1, 8))])
    batch.unwritten[0] = 1
    runner.compute(batch, [0])
    assert torch.equal(torch.from_dlpack(runner.memory.blocks)[1:], before[1:])


@FAMILIES
def test_the_mtp_layer_guesses_as_transformers_does(folder_of, family):
    spec, tokens = with_mtp(folder_of(family)), TOKENS[:50]
    expected = mtp_guesses(folder_of(family), tokens)
    found = [Pair(spec).guess(tokens, compiled=True), Pair(spec, ReferenceKernels()).guess(tokens)]
    for ours in [*found, guess_on_ranks(spec, tokens, Layout(tp=2, dcp=2))]:
        assert (ours - expected).abs().max() < 2e-4
