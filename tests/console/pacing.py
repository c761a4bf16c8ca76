"""Holds a scripted reply at a chosen length, so that no test races the model."""

import asyncio
import threading
from contextlib import contextmanager

from engine.runner.model_runner import samples_of


async def separate_chunks():
    """Wait between two chunks, since the console shows no speed for a reply that comes in 5 ms."""
    await asyncio.sleep(0.02)


@contextmanager
def held_at(rig, tokens):
    """Yields a function that allows more. With speculation, a reply may stop 8 tokens short."""
    changed, run = threading.Condition(), rig.decode.runner.run

    def allow(more):
        nonlocal tokens
        with changed:
            tokens += more
            changed.notify()

    def paced(spans):
        reach = max(
            (sample.position - sample.prompt_length for sample in samples_of(spans)), default=0
        )
        with changed:
            changed.wait_for(lambda: reach < tokens)
        return run(spans)

    rig.decode.runner.run = paced
    try:
        yield allow
    finally:
        rig.decode.runner.run = run
        allow(float("inf"))
