"""Divides memory between blocks and states, for the planner and for a rank that measures a GPU."""

from typing import NamedTuple

from baton.blocks import CHECKPOINT_BLOCKS, blocks_for
from baton.models.layout import Layout
from baton.specs import ModelSpec

_MIN_BLOCKS, _MIN_SLOTS = 2, 4
_SESSION_TOKENS = 24_576  # a typical agent's context, at which both pools should fill together
# The ends of its prompt and its reply, where it resumed, where its tool loop began, and a dead end.
_SESSION_CHECKPOINTS = 5
_RUNNING_SLOTS = 2  # a sequence's own state, and a checkpoint that is being made of it
# Short requests need slots and few blocks. To fill their batch, states may take this share.
_BATCH_SHARE = 1 / 3


class PoolSizes(NamedTuple):
    blocks: int
    slots: int

    @staticmethod
    def least(model: ModelSpec) -> "PoolSizes":
        return PoolSizes(_MIN_BLOCKS, _MIN_SLOTS if model.state else 0)

    def is_enough(self, model: ModelSpec) -> bool:
        least = self.least(model)
        return self.blocks >= least.blocks and self.slots >= least.slots

    def bytes(self, model: ModelSpec, layout: Layout) -> int:
        """What they take on one rank."""
        block_bytes, slot_bytes = _unit_bytes(model, layout)
        return self.blocks * block_bytes + self.slots * slot_bytes

    def capped(self, model: ModelSpec, layout: Layout, max_running: int) -> "PoolSizes":
        """Limits a default pool to what a tiny model can use."""
        blocks = min(self.blocks, model.useful_blocks(max_running))
        checkpoints = blocks * layout.dcp // CHECKPOINT_BLOCKS
        useful = max(_RUNNING_SLOTS * max_running + checkpoints, _MIN_SLOTS)
        return PoolSizes(blocks, min(self.slots, useful))


def divide_pool(
    model: ModelSpec,
    layout: Layout,
    size: int,
    max_running: int,
    *,
    share: float | None = None,
    context: int = 0,
) -> PoolSizes:
    """Divides one rank's `size` bytes. `share` is the states' share, if the operator chose it.

    By default, states give way until the blocks hold `context` tokens.
    """
    block_bytes, slot_bytes = _unit_bytes(model, layout)
    if not slot_bytes:
        return PoolSizes(size // block_bytes, 0)
    size -= slot_bytes  # slot 0, which takes the writes of padding
    if share:
        slots = int(size * share / slot_bytes)
    else:
        sessions = _sessions(model, size, block_bytes / layout.dcp, slot_bytes, running=True)
        batch = min(_RUNNING_SLOTS * max_running, int(size * _BATCH_SHARE / slot_bytes))
        slots = max(int(sessions * (_SESSION_CHECKPOINTS + 1)), batch)
        kept = -(-blocks_for(context) // layout.dcp) * block_bytes
        slots = min(slots, (size - kept) // slot_bytes)
    slots = max(min(slots, (size - _MIN_BLOCKS * block_bytes) // slot_bytes), _MIN_SLOTS)
    return PoolSizes(max(size - slots * slot_bytes, 0) // block_bytes, slots)


def divide_tier(model: ModelSpec, size: int, min_blocks: int, share: float | None) -> PoolSizes:
    """Divides a worker's tier, which must have room for `min_blocks` and one state."""
    block_bytes, slot_bytes = _unit_bytes(model, Layout())
    if not slot_bytes:
        return PoolSizes(size // block_bytes, 0)
    sessions = _sessions(model, size, block_bytes, slot_bytes, running=False)
    wanted = int(size * share / slot_bytes if share else sessions * _SESSION_CHECKPOINTS)
    slots = max(min(wanted, (size - min_blocks * block_bytes) // slot_bytes), 1)
    return PoolSizes((size - slots * slot_bytes) // block_bytes, slots)


def _sessions(
    model: ModelSpec, size: int, block_bytes: float, slot_bytes: int, *, running: bool
) -> float:
    """How many typical sessions fit in `size` bytes."""
    blocks = blocks_for(min(_SESSION_TOKENS, model.max_context))
    return size / (blocks * block_bytes + (_SESSION_CHECKPOINTS + running) * slot_bytes)


def _unit_bytes(model: ModelSpec, layout: Layout) -> tuple[int, int]:
    """The bytes of a block and of a state on one rank."""
    state = model.state
    return model.kv.shard(layout).block_bytes, state.shard(layout).block_bytes if state else 0
