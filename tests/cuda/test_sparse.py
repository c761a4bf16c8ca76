"""Sparse MLA's Triton kernels: in the interpreter, and compiled at the real models' shapes."""

from dataclasses import replace

import pytest
import torch

from bench.gpu.sparse import CASES
from engine.kernels.comparison import TOLERANCES, error_of

pytestmark = pytest.mark.cuda


def kernels_on(interpreted, dtype=torch.float16, deterministic=False, **gpu):
    from engine.kernels.cuda.launch import Gpu

    return interpreted(dtype, gpu=replace(Gpu.current(), **gpu), deterministic=deterministic)


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(interpreted, name):
    assert error_of(CASES[name], interpreted(torch.float16)) <= TOLERANCES[torch.float16]


@pytest.mark.parametrize("name", ["sparse MLA, odd sizes", "sparse MLA with many chosen"])
def test_deterministic_kernels_match_the_reference_in_float32(interpreted, name):
    kernels = interpreted(torch.float32, deterministic=True)
    assert error_of(CASES[name], kernels) <= TOLERANCES[torch.float32]


def test_scores_that_do_not_fit_in_the_workspace_take_several_rounds(interpreted):
    kernels = kernels_on(interpreted, workspace_bytes=3000)  # which holds five rows
    assert error_of(CASES["sparse MLA"], kernels) <= TOLERANCES[torch.float16]
