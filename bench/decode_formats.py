"""One stream's decoding in each weight format, against the memory-bandwidth limit for its bytes.

    python -m bench.decode_formats [FORMAT ...]

The model has SmolLM2-1.7B's shapes and random weights. As in published checkpoints, its head stays
in bfloat16. Each round times the model runner's steps, sampling included, between two measurements
of the bandwidth, and then a prompt. The limit counts the weights in memory, and no KV.
"""

import argparse
import json
import os
import sys
import time
from array import array
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from baton.blocks import blocks_for
from baton.messages import Sampling
from baton.models.quantization import Quantization, Scheme
from baton.specs import ModelSpec
from bench.common.figures import cell, spread
from bench.common.limits import Limits, active_bytes
from cluster.config import Model
from cluster.hardware.machine import usable_cores
from cluster.planning.models import resolve_model
from engine.kernels.cpu.backend import CpuKernels
from engine.runner.model_runner import ModelRunner
from engine.scheduler.plan import SampleRequest, Span

_CONFIG = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 130000,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
_SCHEMES = {
    "bfloat16": None,
    "fp8": Scheme("fp8", (128, 128)),  # a scale for each channel is held in the same way
    "mxfp8": Scheme("mxfp8", (1, 32)),
    "w4a16": Scheme("int4", (1, 128)),
    "w4a16-32": Scheme("int4", (1, 32)),
    "awq": Scheme("int4", (1, 128), zeros=True),
    "mxfp4": Scheme("mxfp4", (1, 32)),
    "nvfp4": Scheme("nvfp4", (1, 16)),
}
_HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"  # which the launcher sets for workers
_ROUNDS, _CONTEXT, _STEPS, _PROMPT = 5, 32, 32, 96


def _spec(scheme: Scheme | None) -> ModelSpec:
    with TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        config.write_text(json.dumps(_CONFIG))
        spec = resolve_model(Model(source=str(config), random_weights=True), with_weights=False)
    quantization = scheme and Quantization(rules=((r"model\.layers\.", scheme),))
    return replace(spec, architecture=replace(spec.architecture, quantization=quantization))


def _seconds(runner: ModelRunner, start: int, end: int) -> float:
    """Runs the tokens at these positions as one step."""
    blocks = array("i", range(1, blocks_for(end) + 1))
    sample = SampleRequest(Sampling(), 0, end, end, None)
    span = Span(array("i", range(start, end)), start, blocks, sample)
    began = time.perf_counter()
    runner.run([span])
    return time.perf_counter() - began


def _measure(spec: ModelSpec, limits: Limits, threads: int) -> list[dict[str, float]]:
    runner, rounds = ModelRunner(spec, CpuKernels(threads)), []
    runner.reserve(blocks_for(_PROMPT), _PROMPT)
    _seconds(runner, 0, _PROMPT)
    for _ in range(_ROUNDS):
        before = limits.bandwidth()
        step = median(_seconds(runner, at, at + 1) for at in range(_CONTEXT, _CONTEXT + _STEPS))
        bandwidth = (before + limits.bandwidth()) / 2
        rounds.append(
            {
                "share of the limit, %": 100 * active_bytes(spec) / step / bandwidth,
                "tokens/s": 1 / step,
                "bandwidth, GB/s": bandwidth / 1e9,
                "prompt tokens/s": _PROMPT / _seconds(runner, 0, _PROMPT),
            }
        )
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.decode_formats", description=__doc__)
    parser.add_argument("formats", nargs="*", help=f"by default all: {', '.join(_SCHEMES)}")
    parser.add_argument("--threads", type=int, default=usable_cores())
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.formats if name not in _SCHEMES]:
        parser.error(f"unknown format {unknown[0]!r}; choose from {', '.join(_SCHEMES)}")
    if _HUGE_PAGES not in os.environ:  # torch may have read it already
        os.execve(sys.executable, sys.orig_argv, os.environ | {_HUGE_PAGES: "1"})
    limits = Limits(arguments.threads)
    for name in arguments.formats or _SCHEMES:
        spec = _spec(_SCHEMES[name])
        rounds = _measure(spec, limits, arguments.threads)
        figures = (f"{key} {cell(spread([own[key] for own in rounds]))}" for key in rounds[0])
        print(f"{name}, {active_bytes(spec) / 1e6:.0f} MB: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
