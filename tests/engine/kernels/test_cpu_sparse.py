"""The C kernels of sparse MLA, in every variant that this CPU runs."""

import pytest
import torch

from bench.gpu.sparse import CASES
from engine.kernels.batch import Batch
from engine.kernels.comparison import Side
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.library import runnable_variants
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.sparse import Indexer
from engine.kernels.reference import ReferenceKernels

# With AVX-512 BF16, queries and softmax weights are rounded too.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 3e-2}
NAMES = [name for name, case in CASES.items() if not case.fp8 and not case.first_element]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("variant", runnable_variants(), ids=lambda path: path.stem)
def test_the_kernels_choose_and_attend_as_the_reference_does(variant, dtype):
    both = CpuKernels(2, variant), ReferenceKernels()
    for name in NAMES:
        results = (CASES[name](Side(ops, dtype, ops.device)) for ops in both)
        for ours, theirs in zip(*results, strict=True):
            if theirs.is_floating_point():
                errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
                assert errors.max() <= TOLERANCES[dtype], name
            else:
                assert torch.equal(ours, theirs), name


@pytest.mark.parametrize("kernels", [CpuKernels(1), ReferenceKernels()], ids=["C", "reference"])
@pytest.mark.parametrize("hides_first", [False, True])
def test_ties_go_to_the_earliest_tokens_even_among_a_million(kernels, hides_first):
    pool = torch.ones(4, 1, 1, 16, 16)
    pool[3] = 2
    table = [1, *[2] * 65_534, 3]  # only the last block scores higher
    batch = Batch.of([([0], 16 * len(table) - 14, table)])
    indexer = Indexer(Heads(1, 1, 16, 1, hides_first=hides_first), torch.zeros(16), 6, 1 << 20)
    candidates = kernels.find_candidates(torch.ones(1, 16), torch.ones(1, 1), indexer, pool, batch)
    earliest = [17, 18, 19] if hides_first else [16, 17, 18]
    assert kernels.keep_best(candidates, indexer, batch).tolist() == [[*earliest, 48, 49, 50]]
