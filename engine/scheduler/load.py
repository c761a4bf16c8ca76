"""Computes the load that a worker reports, with interactive and background requests apart."""

from baton.blocks import BLOCK_TOKENS, blocks_for
from baton.messages import Load, Submit
from baton.rates import pairs
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.fairness import exceeds_fair_share
from engine.scheduler.sequence import BaseSequence, Sequence, State


def load_of(
    sequences: list[BaseSequence], pool: BlockPool, states: BlockPool | None = None
) -> Load:
    """Leaves out parked sequences, so that routers still send smaller ones that can run."""
    load = _sum([sequence for sequence in sequences if not sequence.is_background], pool)
    if background := [sequence for sequence in sequences if sequence.is_background]:
        room = pool.size - min(load.blocks_in_use, pool.in_use)
        load.background = own = _sum([s for s in background if not _cannot_fit(s, room)], pool)
        # A shared block is counted once for each sequence. Any error favours the interactive side.
        own.blocks_in_use = max(min(own.blocks_in_use, pool.in_use - load.blocks_in_use), 0)
    load.blocks_in_use, load.blocks_cached = pool.in_use, pool.cached
    if states:
        load.states_in_use, load.states_cached = states.in_use, states.cached
    return load


def is_busy(
    submit: Submit, present: list[BaseSequence], pool: BlockPool, max_running: int, max_queued: int
) -> bool:
    """Whether the queue is full, or for a request that may not queue, whether it would have to."""
    if submit.may_queue and len(present) + submit.choices <= max_running + max_queued:
        return False
    sequences = (s for s in present if isinstance(s, Sequence))
    # These are the sequences that it cannot preempt.
    rivals = [s for s in sequences if submit.is_background or not s.is_background]
    if submit.may_queue:
        return exceeds_fair_share(submit.tenant, submit.choices, rivals, max_running + max_queued)
    needed = blocks_for(len(submit.tokens)) - pool.count_cached(submit.hashes)
    room = pool.size - load_of(present, pool).non_preemptible_blocks
    waiting = (blocks_for(s.num_pending) for s in rivals if s.state is State.WAITING)
    room -= sum(map(pool.footprint, waiting))
    return len(rivals) + submit.choices > max_running or needed > room


def is_parked(sequence: BaseSequence, admitted: list[BaseSequence], pool: BlockPool) -> bool:
    """Whether a background sequence cannot fit until interactive sequences finish."""
    used = sum(pool.footprint(len(s.block_table)) for s in admitted if not s.is_background)
    return _cannot_fit(sequence, pool.size - min(used, pool.in_use))


def _cannot_fit(sequence: BaseSequence, room: int) -> bool:
    return sequence.state is State.WAITING and blocks_for(sequence.num_slots) > room


def _sum(sequences: list[BaseSequence], pool: BlockPool) -> Load:
    load = Load()
    for sequence in sequences:
        load.waiting += sequence.state is State.WAITING
        load.blocks_in_use += pool.footprint(len(sequence.block_table))
        if not isinstance(sequence, Sequence):
            continue  # a prefetch computes nothing
        # Counting from the published blocks includes the tokens of a step in flight.
        start, end = sequence.num_published_blocks * BLOCK_TOKENS, len(sequence.tokens)
        if sequence.state is State.RUNNING:  # it may have gone back to a checkpoint
            start = min(start, sequence.num_computed_tokens + 1)
        if sequence.generates:
            load.decodes, load.context_tokens = load.decodes + 1, load.context_tokens + end
            if not sequence.num_generated:
                load.pending, load.pending_tokens = load.pending + 1, load.pending_tokens + end
        if not sequence.index and (end - start > 2 * BLOCK_TOKENS or not sequence.num_generated):
            if sequence.state is not State.RUNNING:
                start = max(start, sequence.submit.found_blocks * BLOCK_TOKENS)
            load.queued_prompts += end - start > BLOCK_TOKENS
            load.queued_tokens += end - start
            load.queued_pairs += pairs(start, end)
    load.running = len(sequences) - load.waiting
    return load
