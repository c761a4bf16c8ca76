"""A batch's metadata as the kernels read it: on the device, padded, and split for attention."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.specs import BLOCK_TOKENS
from engine.kernels.cuda.tiles import ITEM_FIELDS, MERGE_FIELDS, Sequences, Tiling, cut, slots_for
from engine.kernels.device import upload
from engine.kernels.interface import Batch, BatchShape

_NO_TOKEN = 2**31 - 1  # outside every vocabulary, so a padding token embeds to zeros
_FIXED_INTEGERS = 4 << 20


class Tilings(NamedTuple):
    narrow: Tiling  # for sequences whose new tokens fit in one narrow tile, such as decodes
    wide: Tiling


class AttentionPlan(NamedTuple):
    tilings: Tilings
    items: tuple[Tensor, Tensor]  # narrow and wide; an item with no rows does nothing
    merges: Tensor


class FixedBuffers:
    """The static input buffers of all CUDA graphs. Array offsets depend only on the padded size."""

    def __init__(self, device: torch.device) -> None:
        self.rows, self.work = torch.zeros(2, _FIXED_INTEGERS, dtype=torch.int32, device=device)

    def can_hold(self, shape: BatchShape) -> bool:
        return not shape.has_images and shape.num_blocks <= _FIXED_INTEGERS * 0.9


class DeviceBatch:
    """`batch`, padded to `rows` tokens. Padding tokens write to block 0 and attend to nothing."""

    def __init__(
        self, batch: Batch, rows: int, device: torch.device, fixed: FixedBuffers | None = None
    ) -> None:
        self.batch, self.rows, self._device, self._fixed = batch, rows, device, fixed
        tokens, positions, starts, block_tables, block_table_starts = (
            np.frombuffer(values, np.int32) for values in batch.arrays
        )
        counts = np.diff(starts).astype(np.int64)
        self._sequences = Sequences(starts[:-1], counts, positions[starts[:-1]], block_table_starts)
        blocks = block_tables[np.repeat(block_table_starts, counts) + positions // BLOCK_TOKENS]
        per_token = _pad(tokens, rows, _NO_TOKEN), _pad(positions, rows), _pad(blocks, rows)
        self.tokens, self.positions, self.blocks, self.block_tables = self._upload(
            [*per_token, block_tables], fixed.rows if fixed else None
        )
        if batch.pending_tokens:
            self.tokens.index_copy_(0, *batch.pending_tokens)
        self.work: AttentionPlan | None = None

    def plan(self, tilings: Tilings) -> AttentionPlan:
        if self.work and self.work.tilings == tilings:
            return self.work
        (narrow, wide), sequences, rows = tilings, self._sequences, self.rows
        is_narrow = sequences.counts <= narrow.rows
        first = cut(sequences.where(is_narrow), narrow, 0)
        second = cut(sequences.where(~is_narrow), wide, slots_for(narrow))
        # A padding token is a merge of zero splits, which writes zeros.
        padding = np.arange(self.batch.num_tokens, rows)[:, None] * [1, 0, 0, 0]
        arrays = [first.items, second.items, np.concatenate([first.merges, second.merges, padding])]
        if self._fixed:
            max_wide = rows // wide.rows + rows // (narrow.rows + 1) + wide.target
            sizes = rows + narrow.target, max_wide * (self.batch.shape.max_query_len > narrow.rows)
            arrays = [*map(_pad, arrays, sizes), _pad(arrays[2], rows, -1)]
        *items, merges = self._upload(arrays, self._fixed.work if self._fixed else None)
        views = items[0].view(-1, ITEM_FIELDS), items[1].view(-1, ITEM_FIELDS)
        self.work = AttentionPlan(tilings, views, merges.view(-1, MERGE_FIELDS))
        return self.work

    def _upload(self, arrays: list[np.ndarray], into: Tensor | None) -> list[Tensor]:
        """Uploads all arrays at once, each 16-byte aligned, as Triton specializes on alignment."""
        starts = np.cumsum([0, *(-(-values.size // 4) * 4 for values in arrays)]).tolist()
        joined = np.empty(starts[-1], np.int32)
        for start, values in zip(starts, arrays, strict=False):
            joined[start : start + values.size] = values.ravel()
        sent = upload(torch.from_numpy(joined), self._device, into)
        return [sent[start : start + a.size] for start, a in zip(starts, arrays, strict=False)]


def _pad(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    filled = np.full((size, *values.shape[1:]), filler, np.int32)
    filled[: len(values)] = values
    return filled
