"""Single-request decode against the roofline and transformers: `python -m bench.one_stream MODEL`.

It starts the default cluster. Each round then measures the machine's memory bandwidth, Baton over
HTTP, and transformers (from the `test` extra) in both precisions. Prefill is always excluded.
"""

import asyncio
import sys
import time
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.common.launched import launched
from bench.common.limits import Limits, active_bytes
from bench.common.load import Target, run_load, succeeded
from bench.common.workload import Workload
from cluster.config import Model
from cluster.hardware.machine import usable_cores
from cluster.planning.models import resolve_model

_WORKLOAD = Workload(streams=1, requests=1, prompt_tokens=32, output_tokens=128)
_ROUNDS = 5


def _baton_rate(url: str, seed: str) -> float:
    (sample,) = succeeded(asyncio.run(run_load(Target(url), _WORKLOAD, seed, 600)))
    return 1 / sample.mean_itl


@torch.inference_mode()
def _transformers_rate(model: Any, tokens: torch.Tensor) -> float:
    def seconds(count: int) -> float:
        began = time.perf_counter()
        model.generate(tokens, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return time.perf_counter() - began

    return (_WORKLOAD.output_tokens - 1) / (seconds(_WORKLOAD.output_tokens) - seconds(1))


def main() -> None:
    spec, cores = resolve_model(Model(source=sys.argv[1])), usable_cores()
    torch.set_num_threads(cores)
    tokenizer = AutoTokenizer.from_pretrained(spec.folder)
    dtypes = ("bfloat16", "float32")
    peers = {name: AutoModelForCausalLM.from_pretrained(spec.folder, dtype=name) for name in dtypes}
    limits, size, rounds = Limits(cores), active_bytes(spec), []
    with launched([*sys.argv[1:], "--kv-memory", "256MiB"]) as (_, url):
        _baton_rate(url, "warm")
        for index in range(_ROUNDS):
            seed = f"one stream/{index}"
            tokens = tokenizer(_WORKLOAD.prompts(seed), return_tensors="pt").input_ids
            before, ours = limits.bandwidth(), _baton_rate(url, seed)
            limit = (before + limits.bandwidth()) / 2
            theirs = {name: _transformers_rate(peer, tokens) for name, peer in peers.items()}
            rounds.append(
                {"Baton, tokens/s": ours, "Memory bandwidth, GB/s": limit / 1e9}
                | {f"transformers in {name}, tokens/s": rate for name, rate in theirs.items()}
                | {"Share of the limit": ours * size / limit}
                | {"Speed-up over the faster transformers": ours / max(theirs.values())}
            )
    print(f"Active weights: {size / 1e6:.0f} MB")
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        print(f"{name}: {median(values):.3g} ({min(values):.3g}-{max(values):.3g})")


if __name__ == "__main__":
    main()
