"""Decides which checkpoints stay in the state pool, and which go to its tiers. Pure.

A session's path collects a checkpoint or two with every turn, and a later prompt can use few of
them. Those are kept, and the others are demoted, so that they are evicted first.
"""

from baton.blocks import BLOCK_TOKENS, CHECKPOINT_TOKENS
from baton.hashing import checkpoints_near
from baton.messages import Submit
from engine.scheduler.offload import OffloadManager
from engine.scheduler.sequence import BaseSequence, Sequence

_PROMOTED_TOKENS = 1024  # a checkpoint after this many tokens outlasts a flood of short requests


class CheckpointCache:
    """Checkpoints are given by their sequence and their position in it."""

    def __init__(self, offload: OffloadManager) -> None:
        self._pool, self._offload = offload.pool, offload
        # Turns leave promoted dead ends, which must not crowd out the first turns of new sessions.
        self._pool.promoted_ratio = 3
        # Both map a slot to its hash, so an entry lapses when its slot is reused.
        self._forks: dict[int, bytes] = {}  # where several prompts part
        self._user_turns: dict[int, bytes] = {}  # the ends of prompts that a user's message ends

    def publish(self, sequence: BaseSequence, end: int, slot: int) -> None:
        """It is promoted while its sequence runs, or that one's later ones might evict it."""
        self._pool.publish(slot, _hash_at(sequence, end))
        if sequence.is_demoted:
            self._pool.demote(slot)
        else:
            self._pool.promote([slot])
        if end in sequence.forks:
            self._forks[slot] = _hash_at(sequence, end)

    def demote(self, sequence: BaseSequence, end: int) -> None:
        slot = self._pool.find(block_hash := _hash_at(sequence, end))
        if slot and self._forks.get(slot) != block_hash:
            self._pool.pin([slot])
            self._pool.demote(slot)
            self._pool.unpin([slot])

    def reset_priority(self, sequence: BaseSequence, end: int) -> None:
        slots = self._pool.match([_hash_at(sequence, end)])
        self._pool.pin(slots)
        self._pool.reset_priority(slots)
        self._pool.unpin(slots)

    def retain(self, sequence: BaseSequence, start: int) -> list[int]:
        """Takes a finished sequence that resumed at `start`, and returns the positions kept."""
        ends = range(0, sequence.num_published_blocks * BLOCK_TOKENS + 1, CHECKPOINT_TOKENS)[1:]
        held = {end: slot for end in ends if (slot := self._pool.find(_hash_at(sequence, end)))}
        kept = self._worth_keeping(sequence, held)
        for end, slot in held.items():
            if end in kept:
                self._pool.pin([slot])  # which makes it the most recently used
                if sequence.is_promoted or end >= _PROMOTED_TOKENS:
                    self._pool.promote([slot])
                else:
                    self._pool.reset_priority([slot])
                self._pool.unpin([slot])
                self._offload.save([_hash_at(sequence, end)])
            # This may be a side request, such as for a title, whose session goes on from `start`.
            elif isinstance(sequence, Sequence) and not start - CHECKPOINT_TOKENS <= end <= start:
                self.demote(sequence, end)
        return sorted(kept & held.keys())

    def _worth_keeping(self, sequence: BaseSequence, held: dict[int, int]) -> set[int]:
        def marked(marks: dict[int, bytes]) -> list[int]:
            return [end for end, slot in held.items() if marks.get(slot) == _hash_at(sequence, end)]

        def mark(marks: dict[int, bytes], ends: set[int]) -> None:
            marks.update({held[end]: _hash_at(sequence, end) for end in ends if end in held})

        submit, ends = sequence.submit, prompt_ends(sequence)
        mark(self._forks, sequence.forks)
        if not isinstance(submit, Submit):  # a prefetch cannot tell why its checkpoint was kept
            mark(self._forks, ends)
        elif submit.max_tokens and not submit.in_tool_loop:
            mark(self._user_turns, ends)
        # Templates drop a tool loop's reasoning once it has ended, which changes all but its start.
        turns = marked(self._user_turns)
        last_turn = [end for end in turns[-2:] if end >= turns[-1] - CHECKPOINT_TOKENS]
        forks = marked(self._forks)  # the first is usually the system prompt's
        # A prefetch keeps every fork, since a moved session's checkpoints all arrive as forks.
        if isinstance(submit, Submit):
            del forks[1:-1]
        latest = checkpoints_near(sequence.num_tokens) | {max(held, default=0)}
        return {*forks, *last_turn, *ends, *latest}


def prompt_ends(sequence: BaseSequence) -> set[int]:
    """A prefill-only request already ends where the router wants its checkpoint."""
    if isinstance(sequence.submit, Submit) and sequence.generates:
        return checkpoints_near(sequence.submit.prompt_length)
    return {max(checkpoints_near(sequence.num_tokens))}


def _hash_at(sequence: BaseSequence, end: int) -> bytes:
    return sequence.hashes[end // BLOCK_TOKENS - 1]
