"""A scheduler's load, with people's and background work apart."""

from baton.messages import Load
from baton.rates import pairs
from baton.specs import BLOCK_TOKENS, blocks_for
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.sequence import Sequence, State


def load_of(sequences: list[Sequence], pool: BlockPool) -> Load:
    """Parked sequences are left out, or routers would send nothing that could pass them."""
    load = _sum([sequence for sequence in sequences if not sequence.is_background])
    if background := [sequence for sequence in sequences if sequence.is_background]:
        room = pool.size - min(load.blocks_in_use, pool.in_use)
        load.background = own = _sum([s for s in background if not _needs_over(s, room)])
        # Each side counts a shared block several times, so this errs towards the people's.
        own.blocks_in_use = max(min(own.blocks_in_use, pool.in_use - load.blocks_in_use), 0)
    load.blocks_in_use, load.blocks_cached = pool.in_use, pool.cached
    return load


def is_parked(sequence: Sequence, admitted: list[Sequence], pool: BlockPool) -> bool:
    """Whether a background sequence must wait for people to leave, whatever else ends."""
    held = sum(len(other.blocks) for other in admitted if not other.is_background)
    return _needs_over(sequence, pool.size - min(held, pool.in_use))


def _needs_over(sequence: Sequence, room: int) -> bool:
    return sequence.state is State.WAITING and blocks_for(len(sequence.tokens)) > room


def _sum(sequences: list[Sequence]) -> Load:
    load = Load()
    for sequence in sequences:
        end, submit = len(sequence.tokens), sequence.submit
        start = sequence.published * BLOCK_TOKENS  # so a step in flight still counts
        load.waiting += sequence.state is State.WAITING
        load.blocks_in_use += len(sequence.blocks)
        if submit.max_tokens:
            load.decodes, load.context_tokens = load.decodes + 1, load.context_tokens + end
        if not sequence.index and (end - start > 2 * BLOCK_TOKENS or not sequence.generated):
            if sequence.state is not State.RUNNING:
                start = max(start, submit.found_blocks * BLOCK_TOKENS)
            load.queued_prompts += end - start > BLOCK_TOKENS
            load.queued_tokens += end - start
            load.queued_pairs += pairs(start, end)
    load.running = len(sequences) - load.waiting
    return load
