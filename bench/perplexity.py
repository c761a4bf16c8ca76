"""The accuracy cost of quantization: `python -m bench.perplexity [--fp8 | --format NAME] [MODEL]`.

By default it measures INT8 weights. `--format` rounds the model with `bench.quantize` first.
It scores the same passages of Python's manual and standard library with and without quantization.
The CPU kernels have no FP8, so that is measured with the reference, which rounds as GPUs do.
"""

import argparse
import math
import random
from array import array
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import torch
from msgspec.structs import replace
from torch import Tensor

from baton.blocks import blocks_for
from baton.specs import ModelSpec
from baton.vocabulary.load import load_vocabulary
from bench.common.texts import excerpt
from bench.quantize import FORMATS, quantize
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


@lru_cache(maxsize=8)  # each takes 100 MB or more
def _exact_logprobs(runner: ModelRunner, tokens: tuple[int, ...]) -> Tensor:
    return _logprobs(runner, list(tokens))


def _compare(exact_runner: ModelRunner, runner: ModelRunner, passages: list[list[int]]) -> str:
    rows = []
    for tokens in passages:
        exact, rounded = _exact_logprobs(exact_runner, tuple(tokens)), _logprobs(runner, tokens)
        following = torch.tensor(tokens[1:])[:, None]
        losses = (-own.gather(1, following)[:, 0] for own in (exact, rounded))
        divergence = (exact.exp() * (exact - rounded)).sum(1)
        rows.append(torch.stack([*losses, divergence, exact.argmax(1) == rounded.argmax(1)]))
    before, after, mean, same = torch.cat(rows, dim=1).mean(1).tolist()
    return (
        f"perplexity {math.exp(before):.3f} to {math.exp(after):.3f} "
        f"({math.exp(after - before) - 1:+.2%}), divergence {mean:.4f}, same best token {same:.1%}"
    )


def _variants(spec: ModelSpec, formats: list[str], fp8: bool) -> Iterator[tuple[str, ModelSpec]]:
    if not formats:
        yield (
            ("FP8 cache", replace(spec, fp8_kv=True)) if fp8 else ("INT8", replace(spec, int8=True))
        )
    for name in formats:
        with TemporaryDirectory() as folder:
            quantize(Path(spec.folder), Path(folder), name)
            yield name, resolve_model(Model(source=folder))


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.perplexity", description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--fp8", action="store_true", help="measure the cache, not the weights")
    what.add_argument("--format", action="append", default=[], choices=FORMATS, help="repeatable")
    parser.add_argument(
        "--passages",
        type=int,
        default=_PASSAGES,
        choices=range(1, _PASSAGES + 1),
        metavar="N",
        help="of each kind",
    )
    arguments = parser.parse_args()

    def load(spec: ModelSpec) -> ModelRunner:
        kernels = ReferenceKernels() if arguments.fp8 else CpuKernels(usable_cores())
        runner = ModelRunner(spec, kernels)
        runner.reserve(blocks_for(_TOKENS), _TOKENS)
        return runner

    spec = resolve_model(Model(source=arguments.model))
    draw, encode = random.Random(0), load_vocabulary(Path(spec.folder)).encode
    pages = [text for _, text in sorted(topics.items()) if len(text) > 8 * _TOKENS]
    texts = {
        "English": [" ".join(page.split()) for page in draw.sample(pages, _PASSAGES)],
        "Python": [excerpt(draw, 8 * _TOKENS)[1] for _ in range(_PASSAGES)],
    }
    exact = load(spec)
    for name, variant in _variants(spec, arguments.format, arguments.fp8):
        runner = load(variant)
        for kind, own in texts.items():
            passages = [encode(text)[:_TOKENS] for text in own[: arguments.passages]]
            print(f"{name}, {kind}: {_compare(exact, runner, passages)}", flush=True)


if __name__ == "__main__":
    main()
