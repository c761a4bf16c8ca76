"""Cuts a step's attention into items of about equal work, on the host, while the last step runs.

A tile is some consecutive rows of one sequence. An item is a tile and a stretch of its keys. A tile
is split into several items only when the tiles alone would leave part of the GPU idle, so one long
context among many short ones is split, and they are not.
"""

from typing import NamedTuple

import numpy as np

ITEM_FIELDS = 8  # row, rows, position, table, first key, end of keys, partial slot, splits
MERGE_FIELDS = 4  # row, partial slot, splits, unused


class Tiling(NamedTuple):
    """The shape of the attention kernel's programs."""

    lanes: int  # pairs of a row and a query head
    heads: int  # of the query heads that share a key, how many one program takes
    keys: int  # in one turn of its loop
    target: int  # items that fill the GPU
    warps: int
    stages: int

    @property
    def rows(self) -> int:
        return self.lanes // self.heads


class Sequences(NamedTuple):
    """An entry for each."""

    first_rows: np.ndarray
    counts: np.ndarray
    positions: np.ndarray  # of the first rows
    tables: np.ndarray  # where their block tables begin

    def where(self, chosen: np.ndarray) -> "Sequences":
        return Sequences(*(values[chosen] for values in self))


class Cut(NamedTuple):
    items: np.ndarray  # the longest first, so that none starts late
    merges: np.ndarray  # for each row of a tile that was split


def slots_for(tiling: Tiling) -> int:
    """The most partial results that `cut` can call for."""
    return tiling.target * tiling.rows


def cut(sequences: Sequences, tiling: Tiling, first_slot: int) -> Cut:
    """Gives at most `tiling.target` more items than there are tiles."""
    owner, index = _spread(-(-sequences.counts // tiling.rows))
    own, offsets = sequences.where(owner), index * tiling.rows
    rows, positions = own.first_rows + offsets, own.positions + offsets
    counts = np.minimum(own.counts - offsets, tiling.rows)
    lengths = positions + counts
    turns = -(-lengths // tiling.keys)
    splits = np.maximum(turns * tiling.target // max(turns.sum(), 1), 1).clip(max=turns)
    merged = np.where(splits > 1, counts, 0)
    slots = first_slot + np.cumsum(merged * splits) - merged * splits

    tile, split = _spread(splits)
    begins = turns[tile] * split // splits[tile] * tiling.keys
    ends = np.minimum(turns[tile] * (split + 1) // splits[tile] * tiling.keys, lengths[tile])
    fields = rows[tile], counts[tile], positions[tile], own.tables[tile], begins, ends
    items = np.stack([*fields, slots[tile] + split, splits[tile]], axis=1)

    tile, row = _spread(merged)
    merges = np.stack([rows[tile] + row, slots[tile] + row * splits[tile], splits[tile], row], 1)
    return Cut(items[np.argsort(begins - ends, kind="stable")], merges)


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For [2, 0, 3]: whose each one is, [0, 0, 2, 2, 2], and its number there, [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
