"""Runs the kernel and engine checks in several processes, since compiling dominates."""

import multiprocessing
import os
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial

import torch

from bench.gpu import cases, delta, engines, formats, sparse, windows
from bench.gpu.results import Result, check
from bench.gpu.shapes import (
    DRAFTED,
    KIMI_RANK,
    LLAMA_8B,
    TINY_GLM,
    TINY_KIMI,
    TINY_LLAMA,
    TINY_QWEN3_5,
    WITH_STATE,
)
from engine.kernels.comparison import TOLERANCES, Case, WeightFormat, error_of
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.cuda.launch import Gpu

_Check = Callable[[CudaKernels], tuple[bool, str]]
_MODULES = cases, formats, windows, delta, sparse
_CASES = {name: case for module in _MODULES for name, case in module.CASES.items()}
_LARGE_CASES = {name: case for module in _MODULES for name, case in module.LARGE_CASES.items()}
_FORMATS: dict[str, WeightFormat] = {"AWQ": formats.AWQ, "fp8": "fp8", "nvfp4": "nvfp4"}


def measure() -> Iterator[Result]:
    # Each process takes over a gigabyte of GPU memory, and two of the checks allocate 4 GiB pools.
    count = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // (5 << 30))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(max(count, 1), context, torch.set_num_threads, (1,)) as processes:
        jobs = *_engine_jobs(), *_kernel_jobs()  # the slowest first
        for done in as_completed([processes.submit(_run, *job) for job in jobs]):
            yield done.result()


def _engine_jobs() -> Iterator[tuple[str, _Check, torch.dtype]]:
    two_layers = LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 20_480}
    for name, config in (("K2.5", KIMI_RANK), ("Llama-8B", two_layers)):
        yield f"{name}'s layers can be deterministic", partial(_same_bits, config), torch.bfloat16
    for name, config in (("Kimi", TINY_KIMI), ("Llama", TINY_LLAMA)):
        for what, holds, dtype in (
            ("gives the reference's tokens", engines.gives_the_references_tokens, torch.float32),
            ("is the same in graphs as eager", engines.graphs_equal_eager, torch.bfloat16),
            ("waits for nothing but tokens", engines.waits_only_for_tokens, torch.bfloat16),
        ):
            yield f"tiny {name} {what}", partial(_without_note, partial(holds, config)), dtype
    for name, config in WITH_STATE.items():
        resumes = partial(_without_note, partial(engines.resumes_from_a_checkpoint, config))
        yield f"tiny {name} resumes from a checkpoint", resumes, torch.float32
    for name, format in _FORMATS.items():
        yield (
            f"{name} matmuls can be deterministic",
            partial(_same_products, format),
            torch.bfloat16,
        )
    own_layers = {"GLM-5's MTP": (TINY_GLM, None), "Qwen3.5's MTP": (TINY_QWEN3_5, None)}
    for name, (config, draft) in (DRAFTED | own_layers).items():
        drafts = partial(engines.drafts_as_the_reference, config, draft)
        yield f"{name} drafts in graphs", partial(_without_note, drafts), torch.float32


def _kernel_jobs() -> Iterator[tuple[str, _Check, torch.dtype]]:
    for name, case in (_LARGE_CASES | _CASES).items():
        if "FP8" not in name or Gpu.current().has_fp8:
            for dtype in (torch.bfloat16, torch.float16):
                yield name, partial(_compare, case, False), dtype
            if name in _LARGE_CASES and "sampling" not in name:
                yield f"{name}, deterministic", partial(_compare, case, True), torch.bfloat16


def _run(name: str, work: _Check, dtype: torch.dtype) -> Result:
    name += f", {str(dtype).removeprefix('torch.')}"
    try:
        return check(name, *work(CudaKernels(dtype)))
    except Exception as error:
        traceback.print_exc()
        return check(name, False, repr(error)[:200])
    finally:
        torch.cuda.empty_cache()


def _compare(case: Case, deterministic: bool, kernels: CudaKernels) -> tuple[bool, str]:
    error = error_of(case, CudaKernels(kernels.dtype, deterministic=deterministic))
    return error <= TOLERANCES[kernels.dtype], f"off by {error:.1e}"


def _same_bits(config: dict, kernels: CudaKernels) -> tuple[bool, str]:
    deterministic = CudaKernels(kernels.dtype, deterministic=True)
    return engines.bits_are_independent(config, deterministic, 5000), ""


def _same_products(format: WeightFormat, kernels: CudaKernels) -> tuple[bool, str]:
    return formats.has_same_bits(format, CudaKernels(kernels.dtype, deterministic=True)), ""


def _without_note(holds: Callable[[CudaKernels], bool], kernels: CudaKernels) -> tuple[bool, str]:
    return holds(kernels), ""
