"""Drives a worker's `EngineCore` and model runner directly, without links."""

import random
from collections import defaultdict
from collections.abc import Iterator

from baton.hashing import block_hashes
from baton.messages import Sampling, Submit, Tokens
from engine.runner.model_runner import ModelRunner
from engine.scheduler.batch import Policy
from engine.worker.core import EngineCore, States

_ROOT = bytes(16)


def random_request(seed: int, length: int, max_tokens: int, sampling: Sampling) -> Submit:
    """A random prompt, of tokens that every model has."""
    tokens = random.Random(seed).choices(range(256), k=length)
    return Submit(
        request=str(seed),
        tokens=tokens,
        root=_ROOT,
        hashes=block_hashes(_ROOT, tokens),
        max_tokens=max_tokens,
        sampling=sampling,
    )


def steps(
    runner: ModelRunner, policy: Policy, requests: list[Submit], *, overlaps: bool
) -> Iterator[list[Tokens]]:
    """Yields the tokens of each step as it ends."""
    blocks, slots = len(runner.memory.blocks) - 1, runner.pools.states
    states = None if slots is None else States(len(slots) - 1, 1, {})
    core = EngineCore(blocks, policy, {}, overlaps, draft=runner.spec.draft, states=states)
    scheduler = core.scheduler
    if not all(map(scheduler.submit, requests)):
        raise ValueError("the pool or the queue is too small for these requests")
    while (plan := scheduler.plan()).spans or scheduler.in_flight:
        if output := runner.step(plan.spans or None, overlaps=overlaps):
            core.commit(output)
        yield [notice for notice in scheduler.take_notices() if isinstance(notice, Tokens)]


def outputs(stepped: Iterator[list[Tokens]]) -> dict[str, list[int]]:
    tokens: dict[str, list[int]] = defaultdict(list)
    for step in stepped:
        for notice in step:
            tokens[notice.request] += notice.tokens
    return tokens
