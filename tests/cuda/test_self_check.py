"""A worker compares its kernels with the reference before it serves."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from msgspec import structs

from baton.errors import SetupError
from baton.models.families.drafts import mtp_of
from baton.specs import DraftSpec
from bench.gpu.shapes import TINY_KIMI, spec_of
from engine.kernels.comparison import Side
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
