"""Compiles the Triton kernels that a model launches, without needing the target GPU.

It runs as a program, because a process that has loaded Triton's interpreter cannot compile.
"""

import json
import sys
from dataclasses import dataclass

import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget

from baton.blocks import blocks_for
from baton.models.families.drafts import parse_draft
from baton.models.layout import Layout
from baton.specs import DraftSpec
from bench.gpu.shapes import KIMI_LAYERS, LLAMA_8B, spec_of
from engine.distributed.groups import ParallelGroups, ProcessGroup
from engine.kernels.batch import Batch
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.cuda.launch import Gpu
from engine.kernels.interface import SampleParams
from engine.runner.model_runner import ModelRunner
from tests.support.guessing import Pair
from tests.support.models import MetaWeights

# An A100, an L40S, an H100 and a B200.
GPUS = {80: (108, 163 << 10), 89: (142, 99 << 10), 90: (132, 227 << 10), 100: (148, 227 << 10)}
FEW_EXPERTS = KIMI_LAYERS | {"n_routed_experts": 16, "quantization_config": None}
MODELS = {
    "llama": (LLAMA_8B | {"num_hidden_layers": 1}, Layout()),
    "kimi-tp8": (KIMI_LAYERS, Layout(tp=8)),
    "kimi-tp8-dcp8": (KIMI_LAYERS, Layout(tp=8, dcp=8)),
    "kimi-dp8-ep8": (KIMI_LAYERS, Layout(dp=8, ep=8)),
    "kimi-unpacked": (FEW_EXPERTS, Layout(dp=8, ep=8)),
}
# The class of an EAGLE-3 draft for some of those.
DRAFTS = {
    "llama": "LlamaForCausalLMEagle3",
    "kimi-tp8-dcp8": "Eagle3DeepseekV2ForCausalLM",
    "kimi-dp8-ep8": "Eagle3DeepseekV2ForCausalLM",
}


@dataclass
class Driver:
    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class AbsentGpu(Gpu):
    compiled = {}

    def launch(self, kernel, grid, *arguments, **options):
        if all(grid):
            binary = kernel.warmup(*arguments, grid=grid, **self.launch_options, **options)
            self.compiled[binary.hash] = binary


class Mirror(ProcessGroup):
    """Stands for ranks that all hold what this one does."""

    def all_gather(self, x):
        return torch.cat([x] * self.size)

    def exchange(self, x):
        return x


def compile_for(capability, model):
    """Returns the name, shared memory and tensor memory columns of each compiled kernel."""
    gpu = AbsentGpu(torch.device("meta"), capability, *GPUS[capability])
    config, layout = MODELS[model]
    gpu.compiled.clear()
    for fp8, deterministic in {(False, False), (gpu.has_fp8, False), (False, True)}:
        kernels = CudaKernels(torch.bfloat16, gpu, deterministic=deterministic)
        groups, lone = ParallelGroups(layout), ProcessGroup(range(1), 0)
        groups.shards = groups.attention = groups.peers = lone
        groups.context = Mirror(range(layout.dcp), 0)
        spec = spec_of(config, fp8_kv=fp8)
        runner = ModelRunner(spec, kernels, groups=groups, source=MetaWeights())
        runner.attach_pool(0)
        for rows in (1, 40, 2048) if fp8 else (1 << power for power in range(14)):
            runner.compute(_batch(rows), [0])
        if model in DRAFTS:
            _run_draft(model, spec, kernels, groups)
    logits = torch.empty(1, config["vocab_size"], device="meta")
    kernels.sample(logits, [SampleParams(1, 0, 1, 0, 0)])
    return [(b.name, b.metadata.shared, b.metadata.tmem_size or 0) for b in gpu.compiled.values()]


def _run_draft(model, spec, kernels, groups):
    config = MODELS[model][0] | {
        "architectures": [DRAFTS[model]],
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
    capability = int(sys.argv[1])
    triton.runtime.driver.set_active(Driver(capability))
    print(json.dumps(compile_for(capability, sys.argv[2])))
