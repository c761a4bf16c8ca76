"""Plans split-KV attention: cuts a step into work items of about equal size, on the host.

A tile is some consecutive query tokens of one sequence, and an item is a tile and a range of its
keys. A tile is split into several items only if the tiles alone would leave part of the GPU idle.
In a batch of one long context and many short ones, only the long context is split.
"""

from typing import NamedTuple

import numpy as np

ITEM_FIELDS = 8  # first row, rows, position, block table, first key, end key, partial slot, splits
MERGE_FIELDS = 4  # row, partial slot, splits, unused


class Tiling(NamedTuple):
    """The shape of the attention kernel's programs."""

    lanes: int  # (query token, query head) pairs in one program
    heads: int  # how many of a KV head's query heads one program takes
    keys: int  # keys per loop iteration
    target: int  # how many items fill the GPU
    warps: int
    stages: int

    @property
    def rows(self) -> int:
        return self.lanes // self.heads


class Sequences(NamedTuple):
    """Each array has one entry per sequence."""

    first_rows: np.ndarray
    counts: np.ndarray
    positions: np.ndarray  # of each sequence's first new token
    block_table_starts: np.ndarray  # offsets into the batch's `block_tables`

    def where(self, chosen: np.ndarray) -> "Sequences":
        return Sequences(*(values[chosen] for values in self))


class Splits(NamedTuple):
    items: np.ndarray  # longest first, so that no long item starts last
    merges: np.ndarray  # one for each token of a tile that was split


def slots_for(tiling: Tiling) -> int:
    """An upper bound on the partial results that `cut` needs room for."""
    return tiling.target * tiling.rows


def cut(sequences: Sequences, tiling: Tiling, first_slot: int) -> Splits:
    """Returns at most `tiling.target` more items than there are tiles."""
    owner, index = _spread(-(-sequences.counts // tiling.rows))
    own, offsets = sequences.where(owner), index * tiling.rows
    rows, positions = own.first_rows + offsets, own.positions + offsets
    counts = np.minimum(own.counts - offsets, tiling.rows)
    lengths = positions + counts
    key_tiles = -(-lengths // tiling.keys)
    splits = np.maximum(key_tiles * tiling.target // max(key_tiles.sum(), 1), 1).clip(max=key_tiles)
    merged = np.where(splits > 1, counts, 0)
    slots = first_slot + np.cumsum(merged * splits) - merged * splits

    tile, split = _spread(splits)
    begins = key_tiles[tile] * split // splits[tile] * tiling.keys
    ends = np.minimum(key_tiles[tile] * (split + 1) // splits[tile] * tiling.keys, lengths[tile])
    fields = rows[tile], counts[tile], positions[tile], own.block_table_starts[tile], begins, ends
    items = np.stack([*fields, slots[tile] + split, splits[tile]], axis=1)

    tile, row = _spread(merged)
    merges = np.stack([rows[tile] + row, slots[tile] + row * splits[tile], splits[tile], row], 1)
    return Splits(items[np.argsort(begins - ends, kind="stable")], merges)


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turns counts [2, 0, 3] into owners [0, 0, 2, 2, 2] and indices [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
