"""A worker compares its kernels with the reference before it serves."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from msgspec import structs

from baton.errors import SetupError
from baton.models.families.drafts import mtp_of
from baton.specs import DraftSpec
from bench.gpu.shapes import TINY_KIMI, TINY_LLAMA, spec_of
from engine.kernels.comparison import Side
from engine.kernels.reference import ReferenceKernels
from tests.support.rig import group

pytestmark = pytest.mark.cuda
MODEL = structs.replace(spec_of(TINY_KIMI, "float16"), max_context=9000)


def check(model=MODEL, **changes):
    from engine.kernels.cuda.launch import Gpu
    from engine.kernels.cuda.self_check import checked_kernels

    spec = group(model, "decode", device="cuda", step_tokens=8192)
    return checked_kernels(spec, replace(Gpu.current(), **changes))


def test_a_wrong_kernel_stops_the_worker(interpreted, monkeypatch):
    from engine.kernels.cuda.attention import unpaged

    right = unpaged.gather_keys
    monkeypatch.setattr(
        unpaged, "gather_keys", lambda *inputs: [x.roll(1, 0) for x in right(*inputs)]
    )
    with pytest.raises(SetupError, match="kernels for attention are wrong on this GPU"):
        check()


def test_a_kernel_that_is_wrong_only_for_the_draft_stops_the_worker(interpreted, monkeypatch):
    from engine.kernels.cuda.attention import paged

    def unmasked(gpu, queries, heads, *rest, **options):
        right(gpu, queries, heads._replace(hides_first=False), *rest, **options)

    right, draft = paged.attend, mtp_of(structs.replace(MODEL.architecture, draft_layers=1))
    monkeypatch.setattr(paged, "attend", unmasked)
    with pytest.raises(SetupError, match="kernels for the draft model's attention are wrong"):
        check(structs.replace(MODEL, draft=DraftSpec(name="mtp", folder="", architecture=draft)))


def test_a_worker_does_without_cudnn_where_that_fails(interpreted, caplog):
    """A CPU has no cuDNN."""
    assert not check(has_cudnn=True)._gpu.has_cudnn
    assert "without cuDNN's attention" in caplog.text


@pytest.mark.parametrize("kind", ["matmuls", "experts"])
def test_a_format_is_checked_when_its_first_matrix_is_packed(interpreted, monkeypatch, kind):
    from engine.kernels.cuda import packing, self_check
    from engine.kernels.cuda.launch import Gpu

    monkeypatch.setattr(self_check, "_EXPERT_TOKENS", (2,))
    ops = self_check._CheckingKernels(group(MODEL, "decode", device="cuda"), Gpu.current())
    side = Side(ops, torch.float16, ops.device)
    pack = ops.pack if kind == "matmuls" else partial(ops.pack_stack, count=1, gated=False)
    pack(side.weight(32, 32, "fp8"))
    monkeypatch.setattr(packing, "SHORTFALL", dict.fromkeys(packing.SHORTFALL, 2.0**9))
    pack(side.weight(32, 32, "fp8"))  # which is not checked again
    with pytest.raises(SetupError, match=f"kernels for fp8 {kind} are wrong on this GPU"):
        pack(side.weight(32, 32, "fp8-32"))


_SPARSE = {"model_type": "deepseek_v32", "index_topk": 16, "index_n_heads": 4, "index_head_dim": 32}
_WINDOWS = {"model_type": "gpt_oss", "head_dim": 16, "sliding_window": 8, "num_local_experts": 4}
_DELTA = {
    "model_type": "qwen3_5_text",
    "head_dim": 16,
    "num_hidden_layers": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (TINY_KIMI | _SPARSE, "sparse attention"),
        (TINY_LLAMA | _WINDOWS, "sliding windows"),
        (TINY_LLAMA | _DELTA, "the delta rule"),
    ],
)
def test_each_kind_of_layer_has_a_case_that_runs(interpreted, config, name):
    from engine.kernels.cuda.self_check import _cases

    case = dict(_cases(group(spec_of(config, "float16"), "decode", device="cuda")))[name]
    results = list(case(Side(ReferenceKernels(), torch.float16, torch.device("cpu"))))
    assert results
    assert all(result.isfinite().all() for result in results)
