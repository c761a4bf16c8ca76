"""What draft models need from each variant of the C kernels."""

import pytest
import torch
from torch.testing import assert_close

from bench.gpu.cases import DRAFT_CASES
from engine.kernels.batch import Batch
from engine.kernels.comparison import TOLERANCES, error_of
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.library import runnable_variants
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.base import Rope
from engine.kernels.reference import ReferenceKernels


@pytest.fixture(params=runnable_variants(), ids=lambda path: path.stem)
def kernels(request):
    torch.manual_seed(0)
    return CpuKernels(3, request.param)


@pytest.mark.parametrize("name", [name for name in DRAFT_CASES if "shared" not in name])
def test_a_drafts_attention_matches(kernels, name):
    """The case with a shared prefix fills its pages in the GPUs' format."""
    assert error_of(DRAFT_CASES[name], kernels) <= TOLERANCES[torch.float32]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hidden_first_key_affects_only_its_own_query(kernels, dtype):
    heads, qkv = Heads(2, 1, 16, 0.2, hides_first=True), torch.randn(300, 64)
    batch, rope = Batch.of([([0] * 300, 0, range(19))]), Rope(torch.rand(8), 1)

    def attend(ops, rows):
        kv = torch.zeros(19, 1, 2, 16, 16, dtype=dtype)
        queries = ops.store_kv(rows, ops.rope_cos_sin(rope, batch), heads, kv, batch)
        return ops.attend(queries, heads, kv, batch)

    for ops in (kernels, ReferenceKernels()):
        out = attend(ops, qkv)
        assert torch.equal(out[1:], attend(ops, torch.cat([torch.randn(1, 64), qkv[1:]]))[1:])
        assert_close(out[:2], qkv[:2, 48:].repeat(1, 2), atol=0.02, rtol=0)  # their own values


def test_concat_copies_rows_side_by_side(kernels):
    for rows in (0, 1, 40):
        parts = [torch.randn(rows, width) for width in (5, 64, 1)]
        assert torch.equal(kernels.concat(parts), torch.cat(parts, dim=1))
