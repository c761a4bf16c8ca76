"""Checks of the whole engine, with tiny models."""

from collections import defaultdict
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from baton.blocks import BLOCK_TOKENS, DType, blocks_for
from baton.messages import Sampling, Submit
from baton.specs import ModelSpec
from bench.gpu.drive import outputs, random_request, steps
from bench.gpu.shapes import eagle_for, spec_of, with_draft
from decode.policy import DecodePolicy
from engine.kernels.batch import Batch
from engine.kernels.interface import Kernels
from engine.kernels.reference import ReferenceKernels
from engine.models.loader.random_weights import RandomWeights
from engine.runner.model_runner import ModelRunner

_POLICY = DecodePolicy(step_tokens=24, max_running=8, max_queued=8)
_DRAFTING = DecodePolicy(step_tokens=24, max_running=16, max_queued=8, draft_tokens=3)
_BLOCKS, _SLOTS = 40, 8


def gives_the_references_tokens(config: dict[str, Any], kernels: Kernels) -> bool:
    """Checks the engine with CUDA graphs and overlapped steps against the reference kernels."""
    expected = steps(_load(config, ReferenceKernels()), _POLICY, _requests(), overlaps=False)
    ours = steps(_load(config, kernels), _POLICY, _requests(), overlaps=True)
    return outputs(ours) == outputs(expected)


def resumes_from_a_checkpoint(config: dict[str, Any], kernels: Kernels) -> bool:
    """The second request starts from the first one's checkpoint. The reference runs each cold."""
    requests = [random_request(0, length, 4, Sampling(temperature=0)) for length in (66, 71)]
    requests[1].request = "1"
    reference, expected = _load(config, ReferenceKernels()), dict[str, list[int]]()
    for request in requests:
        expected |= outputs(steps(reference, _POLICY, [request], overlaps=False))
    runner, restores = _load(config, kernels), list[int]()
    runner.broadcast = lambda batch, rows: restores.extend(batch.restores)
    return outputs(steps(runner, _POLICY, requests, overlaps=True)) == expected and bool(restores)


def drafts_as_the_reference(
    config: dict[str, Any], draft: dict[str, Any] | None, kernels: Kernels
) -> bool:
    """In CUDA graphs and overlapped steps, each step must accept what the reference's does.

    At a high temperature the shared noise decides, so even random weights get drafts accepted.
    """

    def accepted(own: Kernels, *, overlaps: bool) -> dict[str, list[list[int]]]:
        spec = with_draft(spec_of(config, _dtype(own)), draft, _DRAFTING.draft_tokens)
        chunks = defaultdict(list)
        for step in steps(_start(spec, own), _DRAFTING, requests, overlaps=overlaps):
            for notice in step:
                chunks[notice.request].append(notice.tokens)
        return chunks

    requests = [random_request(n, 5 + 9 * n, 10, Sampling(temperature=2, seed=n)) for n in (0, 1)]
    expected = accepted(ReferenceKernels(), overlaps=False)
    lengths = {len(chunk) for chunks in expected.values() for chunk in chunks}
    return len(lengths) > 2 and accepted(kernels, overlaps=True) == expected


def graphs_equal_eager(config: dict[str, Any], kernels: Kernels) -> bool:
    """Compares bit for bit, as both are padded alike. Each batch reads the earlier ones' KV."""
    graphs, eager = _load(config, kernels), _load(config, kernels.clone(), graphs=False)
    done, block_tables = [0] * 3, [range(1 + 3 * index, 4 + 3 * index) for index in range(3)]
    for counts, padded in (((15, 5, 2), 24), ((1, 1, 1), 4), ((1, 0, 0), 1), ((1, 12, 1), 16)):
        own = [(range(n), done[i], block_tables[i]) for i, n in enumerate(counts) if n]
        done = [before + count for before, count in zip(done, counts, strict=True)]
        rows = list(range(sum(counts)))
        ours = graphs.compute(batch := Batch.of(own), rows)
        shape = batch.shape._replace(num_tokens=padded)
        theirs = eager.compute(replace(batch, common_shape=shape), rows)
        if ours is None or theirs is None or not torch.equal(ours, theirs):
            return False
    return True


def waits_only_for_tokens(config: dict[str, Any], kernels: Kernels) -> bool:
    """In sync debug mode, torch raises on every call that waits for the GPU, except on an event."""
    runners = [_load(config, kernels), _load(config, kernels.clone(), graphs=False)]
    eagle = eagle_for(config, config["vocab_size"] // 2)
    runners.append(_start(with_draft(runners[0].spec, eagle, 3), kernels.clone()))
    torch.cuda.set_sync_debug_mode("error")
    try:
        return all(outputs(steps(r, _DRAFTING, _requests(), overlaps=True)) for r in runners)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def bits_are_independent(config: dict[str, Any], kernels: Kernels, length: int) -> bool:
    """A prompt's last logits: cold, in chunks, and as decodes and drafts in different company."""
    tail, count = 6, blocks_for(length)
    runner = _load(config, kernels, blocks=3 * count + 8, step_tokens=64)
    tokens = random_request(0, length, 1, Sampling()).tokens
    own, twin = list(range(1, count + 1)), list(range(count + 1, 2 * count + 1))
    shared = (length - tail) // BLOCK_TOKENS

    def logits(*spans: tuple[int, int, list[int]]) -> Tensor:
        """Returns those of the last span's last tokens."""
        batch = Batch.of((tokens[start:end], start, table) for start, end, table in spans)
        first = batch.num_tokens - min(spans[-1][1] - spans[-1][0], tail)
        found = runner.compute(batch, list(range(first, batch.num_tokens)))
        assert found is not None
        return found

    cold, start = logits((0, length, own)), length - tail
    logits((0, 37, twin))
    logits((0, 3, [3 * count]), (37, length - 50, twin))
    results = [logits((length - 50, length, twin))]
    results.append(torch.cat([logits((at, at + 1, twin)) for at in range(start, length)]))
    results.append(torch.cat([logits((at, at + 3, twin)) for at in (start, start + 3)]))
    sharing = shared * BLOCK_TOKENS, shared * BLOCK_TOKENS + 1, [*twin[:shared], 3 * count + 1]
    for company in ([(600, 601, own)] * 3, [sharing] * 2):
        steps = [logits(*company, (at, at + 1, twin)) for at in range(start, length)]
        results.append(torch.cat(steps))
    return all(torch.equal(result, cold) for result in results)


def _dtype(kernels: Kernels) -> DType:
    return cast("DType", str(kernels.dtype).removeprefix("torch."))


def _load(config: dict[str, Any], kernels: Kernels, **options: Any) -> ModelRunner:
    return _start(spec_of(config, _dtype(kernels)), kernels, **options)


def _start(
    spec: ModelSpec,
    kernels: Kernels,
    graphs: bool = True,
    blocks: int = _BLOCKS,
    step_tokens: int = _POLICY.step_tokens,
) -> ModelRunner:
    # A tiny model's weights are generated on the CPU, so that the reference gets the same ones.
    source = RandomWeights(kernels.device if spec.architecture.hidden_size > 1024 else None)
    runner = ModelRunner(spec, kernels, source=source)
    if graphs:
        runner.reserve(blocks, step_tokens, state_slots=_SLOTS)
    else:
        runner.attach_pool(blocks, _SLOTS)
    return runner


def _requests() -> list[Submit]:
    penalized = Sampling(temperature=0, repetition_penalty=1.5, frequency_penalty=0.5, logprobs=2)
    return [
        random_request(0, 14, 6, Sampling(temperature=0)),
        random_request(1, 33, 5, Sampling(temperature=0.8, top_p=0.9, seed=1, logit_bias={7: 2})),
        random_request(2, 3, 7, penalized),
    ]
