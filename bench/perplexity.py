"""The accuracy cost of INT8 weights or an FP8 cache: `python -m bench.perplexity [--fp8] [MODEL]`.

It scores the same passages of Python's manual and standard library with and without quantization.
The CPU kernels have no FP8, so that is measured with the reference, which rounds as GPUs do.
"""

import argparse
import math
import random
from array import array
from pathlib import Path
from pydoc_data.topics import topics

import torch
from msgspec.structs import replace
from torch import Tensor

from baton.blocks import blocks_for
from baton.vocabulary.load import load_vocabulary
from bench.common.texts import excerpt
from cluster.config import DEFAULT_MODEL, Model
from cluster.hardware.machine import usable_cores
from cluster.planning.models import resolve_model
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.reference import ReferenceKernels
from engine.runner.model_runner import ModelRunner
from engine.scheduler.plan import Span

_PASSAGES, _TOKENS = 16, 512


def _logprobs(runner: ModelRunner, tokens: list[int]) -> Tensor:
    block_table = array("i", range(1, blocks_for(_TOKENS) + 1))
    logits = runner.logits(Span(array("i", tokens[:-1]), 0, block_table, None))
    assert logits is not None
    return logits.log_softmax(1)


def _compare(runners: list[ModelRunner], passages: list[list[int]]) -> str:
    rows = []
    for tokens in passages:
        exact, rounded = (_logprobs(runner, tokens) for runner in runners)
        following = torch.tensor(tokens[1:])[:, None]
        losses = (-own.gather(1, following)[:, 0] for own in (exact, rounded))
        divergence = (exact.exp() * (exact - rounded)).sum(1)
        rows.append(torch.stack([*losses, divergence, exact.argmax(1) == rounded.argmax(1)]))
    before, after, mean, same = torch.cat(rows, dim=1).mean(1).tolist()
    return (
        f"perplexity {math.exp(before):.3f} to {math.exp(after):.3f} "
        f"({math.exp(after - before) - 1:+.2%}), divergence {mean:.4f}, same best token {same:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.perplexity", description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--fp8", action="store_true", help="measure the cache, not the weights")
    arguments = parser.parse_args()
    spec = resolve_model(Model(source=arguments.model))
    runners = [
        ModelRunner(replace(spec, fp8_kv=on), ReferenceKernels())
        if arguments.fp8
        else ModelRunner(replace(spec, int8=on), CpuKernels(usable_cores()))
        for on in (False, True)
    ]
    for runner in runners:
        runner.reserve(blocks_for(_TOKENS), _TOKENS)
    draw, encode = random.Random(0), load_vocabulary(Path(spec.folder)).encode
    pages = [text for _, text in sorted(topics.items()) if len(text) > 8 * _TOKENS]
    texts = {
        "English": [" ".join(page.split()) for page in draw.sample(pages, _PASSAGES)],
        "Python": [excerpt(draw, 8 * _TOKENS)[1] for _ in range(_PASSAGES)],
    }
    for kind, own in texts.items():
        print(f"{kind}: {_compare(runners, [encode(text)[:_TOKENS] for text in own])}")


if __name__ == "__main__":
    main()
