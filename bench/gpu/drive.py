"""The real scheduler and runner, stepped as a worker steps them, with no links around them."""

import random
from collections import defaultdict
from collections.abc import Iterator

from baton.hashing import block_hashes
from baton.messages import Sampling, Submit, Tokens
from engine.runner.model_runner import ModelRunner
from engine.runner.overlap import Overlap
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.plan import Policy
from engine.scheduler.scheduler import Plan, Scheduler

_ROOT = bytes(16)


def order(seed: int, length: int, max_tokens: int, sampling: Sampling) -> Submit:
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
    runner: ModelRunner, policy: Policy, orders: list[Submit], *, overlaps: bool
) -> Iterator[list[Tokens]]:
    """Gives the tokens of each step as it ends."""
    scheduler = Scheduler(BlockPool(len(runner.memory.blocks) - 1), policy, looks_ahead=overlaps)
    for submit in orders:
        if not scheduler.submit(submit):
            raise ValueError("the pool or the queue is too small for these requests")
    overlap, started = Overlap(runner), Plan()
    while (plan := scheduler.plan()).spans or started.spans:
        if not overlaps:
            scheduler.commit(plan, runner.run(plan.spans))
        elif ended := overlap.advance(plan.spans or None):
            scheduler.commit(started, ended.results)
        started = plan if overlaps else started
        yield [notice for notice in scheduler.take_notices() if isinstance(notice, Tokens)]


def outputs(stepped: Iterator[list[Tokens]]) -> dict[str, list[int]]:
    tokens: dict[str, list[int]] = defaultdict(list)
    for step in stepped:
        for notice in step:
            tokens[notice.request] += notice.tokens
    return tokens
