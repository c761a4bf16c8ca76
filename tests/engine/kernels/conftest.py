"""Each variant of the C kernels."""

import pytest
import torch

from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.build import compile_library
from engine.kernels.cpu.library import runnable_variants

# The AVX-512 code paths with emulated instructions, so that any machine covers them.
EMULATED = "emulated_avx512_bf16"


@pytest.fixture(scope="session", params=[*(path.stem for path in runnable_variants()), EMULATED])
def variant(request, tmp_path_factory):
    if request.param == EMULATED:
        target = tmp_path_factory.mktemp("kernels") / f"{EMULATED}.so"
        return compile_library(target, ["-O1", "-DLANES=16", "-DEMULATE_BF16", "-DEMULATE_VNNI"])
    return next(path for path in runnable_variants() if path.stem == request.param)


@pytest.fixture
def kernels(variant):
    torch.manual_seed(0)
    return CpuKernels(3, variant)
