"""A batch as the kernels read it: in the device's memory, padded, and cut into attention's work."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.specs import BLOCK_TOKENS
from engine.kernels.cuda.tiles import ITEM_FIELDS, MERGE_FIELDS, Sequences, Tiling, cut, slots_for
from engine.kernels.device import upload
from engine.kernels.interface import Batch, Extent

_NO_TOKEN = 2**31 - 1  # in no table, so that a padding row starts as zeros
_FIXED_INTEGERS = 4 << 20


class Tilings(NamedTuple):
    narrow: Tiling  # for sequences that fit in one such tile, as those that generate do
    wide: Tiling


class Work(NamedTuple):
    tilings: Tilings
    items: tuple[Tensor, Tensor]  # for each tiling; one with no rows does nothing
    merges: Tensor


class FixedBuffers:
    """Where a graph finds every batch. Its arrays then have sizes that depend on its rows alone."""

    def __init__(self, device: torch.device) -> None:
        self.rows, self.work = torch.zeros(2, _FIXED_INTEGERS, dtype=torch.int32, device=device)

    def can_hold(self, extent: Extent) -> bool:
        return not extent.has_images and extent.blocks <= _FIXED_INTEGERS * 0.9


class Staged:
    """Rows past the batch's own are padding: they write to block 0, and attend to nothing."""

    def __init__(
        self, batch: Batch, rows: int, device: torch.device, fixed: FixedBuffers | None = None
    ) -> None:
        self.batch, self.rows, self._device, self._fixed = batch, rows, device, fixed
        tokens, positions, starts, tables, table_starts = (
            np.frombuffer(values, np.int32) for values in batch.arrays
        )
        counts = np.diff(starts).astype(np.int64)
        self._sequences = Sequences(starts[:-1], counts, positions[starts[:-1]], table_starts)
        blocks = tables[np.repeat(table_starts, counts) + positions // BLOCK_TOKENS]
        arrays = _fill(tokens, rows, _NO_TOKEN), _fill(positions, rows), _fill(blocks, rows), tables
        self.tokens, self.positions, self.blocks, self.tables = self._send(
            arrays, fixed.rows if fixed else None
        )
        if batch.carried:
            self.tokens.index_copy_(0, *batch.carried)
        self.work: Work | None = None

    def plan(self, tilings: Tilings) -> Work:
        if self.work and self.work.tilings == tilings:
            return self.work
        (narrow, wide), sequences, rows = tilings, self._sequences, self.rows
        is_narrow = sequences.counts <= narrow.rows
        first = cut(sequences.where(is_narrow), narrow, 0)
        second = cut(sequences.where(~is_narrow), wide, slots_for(narrow))
        # Merging no splits gives zeros.
        padding = np.arange(self.batch.rows, rows)[:, None] * [1, 0, 0, 0]
        arrays = [first.items, second.items, np.concatenate([first.merges, second.merges, padding])]
        if self._fixed:
            most_wide = rows // wide.rows + rows // (narrow.rows + 1) + wide.target
            sizes = rows + narrow.target, most_wide * (self.batch.extent.longest > narrow.rows)
            arrays = [*map(_fill, arrays, sizes), _fill(arrays[2], rows, -1)]
        *items, merges = self._send(arrays, self._fixed.work if self._fixed else None)
        narrow_items, wide_items = (values.view(-1, ITEM_FIELDS) for values in items)
        self.work = Work(tilings, (narrow_items, wide_items), merges.view(-1, MERGE_FIELDS))
        return self.work

    def _send(self, arrays: "list | tuple", into: Tensor | None) -> list[Tensor]:
        """In one copy. Each starts on 16 bytes, or Triton would compile a kernel for each case."""
        starts = np.cumsum([0, *(-(-values.size // 4) * 4 for values in arrays)]).tolist()
        joined = np.empty(starts[-1], np.int32)
        for start, values in zip(starts, arrays, strict=False):
            joined[start : start + values.size] = values.ravel()
        sent = upload(torch.from_numpy(joined), self._device, into)
        return [sent[start : start + a.size] for start, a in zip(starts, arrays, strict=False)]


def _fill(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    filled = np.full((size, *values.shape[1:]), filler, np.int32)
    filled[: len(values)] = values
    return filled
