"""The report's fixed workloads, but for the agents'. Each gives a speed, in tokens a second."""

import random
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from baton.errors import SetupError
from bench.common.figures import Figures, measure
from bench.common.load import Sample, Target, seconds_of, send_all, succeeded
from bench.common.workload import words
from bench.report.texts import edit_prompt

PROMPT_TOKENS = 2048
_FEW_TOKENS = 64  # that speculation might give in one step
GREEDY = {"temperature": 0, "ignore_eos": True}
# Greedy text from a small model soon repeats itself, which would flatter speculation.
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 1, "min_p": 0, "ignore_eos": True}


class Work(NamedTuple):
    title: str
    run: Callable[[Target, random.Random], Coroutine[Any, Any, Figures]]


async def _free(target: Target, draw: random.Random) -> Figures:
    def body() -> dict[str, Any]:
        ask = {"role": "user", "content": f"Write a long story with these words:{words(draw, 4)}."}
        return SAMPLED | {"messages": [ask], "max_tokens": 256, "seed": draw.getrandbits(31)}

    return _one_stream(await checked(replace(target, api="chat"), [body(), body()], 1))


async def _edit(target: Target, draw: random.Random) -> Figures:
    bodies = [GREEDY | {"prompt": edit_prompt(draw, 2000), "max_tokens": 384} for _ in range(3)]
    return _one_stream(await checked(target, bodies, 1))


async def _prompt(target: Target, draw: random.Random) -> Figures:
    body = GREEDY | {"prompt": words(draw, PROMPT_TOKENS), "max_tokens": 1}
    samples = await checked(target, [body], 1)
    figures = measure(samples)
    return figures | {"speed": (figures["prompt_tokens"] or PROMPT_TOKENS) / samples[0].ttft}


async def _streams(target: Target, draw: random.Random) -> Figures:
    """The prompts are sent once beforehand, so that all 16 generate from start to end."""
    bodies = [SAMPLED | {"prompt": words(draw, 1024), "seed": number} for number in range(16)]
    filling = await checked(target, [body | {"max_tokens": 1} for body in bodies], 16)
    samples = await checked(target, [body | {"max_tokens": 128} for body in bodies], 16)
    tokens = sum(sample.output_tokens for sample in samples)
    return measure(samples) | {
        "speed": tokens / seconds_of(samples),
        "speed_with_prefill": tokens / (seconds_of(filling) + seconds_of(samples)),
    }


WORKS = {
    "free": Work("One stream, free text", _free),
    "edit": Work("One stream, editing a file that is in the prompt", _edit),
    "prompt": Work("A cold 2,048-token prompt", _prompt),
    "streams": Work("16 streams at 1,024 tokens of context", _streams),
}


async def checked(target: Target, bodies: Sequence[dict[str, Any]], streams: int) -> list[Sample]:
    """Servers can be compared only if each does all the work, and streams it."""
    samples = succeeded(await send_all(target, bodies, streams), target.url)
    for body, sample in zip(bodies, samples, strict=True):
        check_reply(target, body["max_tokens"], sample)
    return samples


def check_reply(target: Target, wanted: int, sample: Sample) -> None:
    if wanted > 1 and sample.usage and (given := sample.output_tokens) < wanted:
        raise SetupError(f"{target.url} gave {given} of {wanted} tokens, despite ignore_eos.")
    if wanted > _FEW_TOKENS and len(sample.arrivals) < 2:
        raise SetupError(f"{target.url} sent a whole reply in one chunk, so it has no pace.")


def _one_stream(samples: list[Sample]) -> Figures:
    """From each first token on, so prefill is left out."""
    tokens = sum(sample.output_tokens - 1 for sample in samples)
    return measure(samples) | {"speed": tokens / sum(s.ended - s.arrivals[0] for s in samples)}
