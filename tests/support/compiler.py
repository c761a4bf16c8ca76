"""Compiles the Triton kernels that a model launches, without needing the target GPU.

It runs as a program, because a process that has loaded Triton's interpreter cannot compile.
`compiling.py` starts it from a test.
"""

import json
import pkgutil
import sys
from dataclasses import dataclass

import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget

from baton.blocks import blocks_for
from baton.models.families.drafts import parse_draft
from baton.specs import DraftSpec
from bench.gpu.shapes import spec_of
from engine.distributed.groups import ParallelGroups, ProcessGroup
from engine.kernels.batch import Batch
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.cuda.launch import Gpu
from engine.kernels.interface import SampleParams
from engine.runner.model_runner import ModelRunner
from tests.support.compiling import GPUS, Model
from tests.support.guessing import Pair
from tests.support.models import MetaWeights


@dataclass
class Driver:
    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@dataclass(frozen=True)
class AbsentGpu(Gpu):
    only: tuple[str, ...] = ()
    compiled = {}

    def launch(self, kernel, grid, *arguments, **options):
        module = kernel.fn.__module__.removeprefix("engine.kernels.cuda.")
        if all(grid) and module.startswith(self.only or ""):
            binary = kernel.warmup(*arguments, grid=grid, **self.launch_options, **options)
            self.compiled[binary.hash] = binary


class Mirror(ProcessGroup):
    """Stands for ranks that all hold what this one does."""

    def all_gather(self, x):
        return torch.cat([x] * self.size)

    def exchange(self, x):
        return x


def compile_for(capability, target, only=()):
    """Returns the compiled kernels. See `compiled_kernels` for the arguments."""
    triton.runtime.driver.set_active(Driver(capability))
    gpu = AbsentGpu(torch.device("meta"), capability, *GPUS[capability], only=tuple(only))
    gpu.compiled.clear()
    if isinstance(target, Model):
        _run_model(target, gpu)
    else:
        target(gpu)
    return list(gpu.compiled.values())


def _run_model(model, gpu):
    variants = [(False, deterministic) for deterministic in model.deterministic]
    if gpu.has_fp8 and model.fp8_rows:
        variants.append((True, False))
    for fp8, deterministic in variants:
        kernels = CudaKernels(torch.bfloat16, gpu, deterministic=deterministic)
        groups, lone = ParallelGroups(model.layout), ProcessGroup(range(1), 0)
        groups.shards = groups.attention = groups.peers = lone
        groups.context = Mirror(range(model.layout.dcp), 0)
        spec = spec_of(model.config, fp8_kv=fp8)
        runner = ModelRunner(spec, kernels, groups=groups, source=MetaWeights())
        runner.attach_pool(0)  # which has block 0, and slot 0 if the model has a state
        for rows in model.fp8_rows if fp8 else model.rows:
            runner.compute(_batch(rows), [0])
        if model.eagle:
            _run_draft(model, spec, kernels, groups)
    logits = torch.empty(1, spec.architecture.vocab_size, device="meta")
    kernels.sample(logits, [SampleParams(1, 0, 1, 0, 0)])


def _run_draft(model, spec, kernels, groups):
    config = model.config | {
        "architectures": [model.eagle],
        "num_hidden_layers": 1,
        "quantization_config": None,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 1],
    }
    draft = DraftSpec(name="", folder="", architecture=parse_draft(config, spec.architecture))
    pair = Pair(replace(spec, draft=draft), kernels, groups, MetaWeights())
    target_pool, pool = pair.pools(1)
    for rows in (1, 40, 2048):
        out = pair.draft.run_target(_batch(rows), target_pool)
        states = out[:, -pair.draft.state_width :].contiguous()
        pair.draft.logits(pair.draft.forward(_batch(rows), pool, states))


def _batch(rows):
    return Batch.of([([0] * rows, 9999, [0] * blocks_for(rows + 9999))])


if __name__ == "__main__":
    binaries = compile_for(int(sys.argv[1]), pkgutil.resolve_name(sys.argv[2]), sys.argv[3:])
    print(json.dumps([(b.name, b.metadata.shared, b.metadata.tmem_size or 0) for b in binaries]))
