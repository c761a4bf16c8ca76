"""The report's workloads other than `agents`. Each measures a speed in tokens a second."""

import random
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, NamedTuple

from bench.common.figures import Figures, measure
from bench.common.load import GREEDY, SAMPLED, Sample, Target, checked, seconds_of
from bench.common.texts import edit_prompt
from bench.common.workload import words

PROMPT_TOKENS = 2048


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
    """Caches the prompts first, so that all 16 requests decode together from start to end."""
    bodies = [SAMPLED | {"prompt": words(draw, 1024), "seed": number} for number in range(16)]
    filling = await checked(target, [body | {"max_tokens": 1} for body in bodies], 16)
    samples = await checked(target, [body | {"max_tokens": 128} for body in bodies], 16)
    tokens = sum(sample.output_tokens for sample in samples)
    return measure(samples) | {
        "speed": tokens / seconds_of(samples),
        "speed_with_prefill": tokens / (seconds_of(filling) + seconds_of(samples)),
    }


WORKLOADS = {
    "free": Work("One stream, free text", _free),
    "edit": Work("One stream, editing a file that is in the prompt", _edit),
    "prompt": Work("A cold 2,048-token prompt", _prompt),
    "streams": Work("16 streams at 1,024 tokens of context", _streams),
}


def _one_stream(samples: list[Sample]) -> Figures:
    """Measures from each first token onward, which excludes prefill."""
    tokens = sum(sample.output_tokens - 1 for sample in samples)
    return measure(samples) | {"speed": tokens / sum(s.ended - s.arrivals[0] for s in samples)}
