"""A batch's metadata as the kernels read it: on the device, padded, and split for attention."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from engine.kernels.batch import MIN_SHARED_BLOCKS, Batch, BatchShape
from engine.kernels.cuda.planning.paged import Geometry, plan_step
from engine.kernels.cuda.planning.prefixes import SharedPrefix, shared_prefixes
from engine.kernels.cuda.planning.rounds import LibraryCall, Prompt, Workspace, plan_rounds
from engine.kernels.cuda.planning.tiles import ITEM_FIELDS, MERGE_FIELDS
from engine.kernels.device import upload

_NO_TOKEN = 2**31 - 1  # outside every vocabulary, so a padding token embeds to zeros
_FIXED_INTEGERS = 4 << 20


class DevicePlan(NamedTuple):
    """A `Plan` on the device. An item with no rows does nothing, nor does a merge of row -1."""

    geometry: Geometry
    narrow: Tensor
    wide: Tensor
    members: Tensor
    row_slots: Tensor
    merges: Tensor
    slots: int


class DeviceRound(NamedTuple):
    blocks: Tensor
    filled: Tensor
    items: Tensor
    members: Tensor
    row_slots: Tensor
    merges: Tensor
    calls: list[LibraryCall]
    slots: int


class Remainder(NamedTuple):
    """The sequences that stay with paged attention while long prompts leave it."""

    rows: Tensor
    batch: "DeviceBatch"


class FixedBuffers:
    """The static input buffers of all CUDA graphs. Array offsets depend only on the padded size."""

    def __init__(self, device: torch.device) -> None:
        self.rows, self.work = torch.zeros(2, _FIXED_INTEGERS, dtype=torch.int32, device=device)
        self.planned: tuple[object, DevicePlan] | None = None  # what `work` holds, and for what

    def can_hold(self, shape: BatchShape) -> bool:
        return not shape.has_images and shape.num_blocks <= _FIXED_INTEGERS * 0.9


class DeviceBatch:
    """`batch`, padded to `rows` tokens. Padding tokens write to block 0 and attend to nothing."""

    def __init__(
        self, batch: Batch, rows: int, device: torch.device, fixed: FixedBuffers | None = None
    ) -> None:
        self.batch, self.rows, self._device, self.fixed = batch, rows, device, fixed
        self._tables = tables = np.frombuffer(batch.block_tables, np.int32)
        self._spans = [range(*ends) for ends in pairwise(batch.starts)]
        positions = np.frombuffer(batch.positions, np.int32)
        sequences = np.repeat(np.arange(len(self._spans)), list(map(len, self._spans)))
        starts = np.frombuffer(batch.block_table_starts, np.int32)[sequences]
        blocks = tables[starts + positions // BLOCK_TOKENS]
        if any(batch.unwritten):
            for span, count in zip(self._spans, batch.unwritten, strict=True):
                blocks[span.start : span.start + count] = 0
        by_token = batch.tokens, sequences, positions, blocks, starts
        arrays = *by_token, batch.slots, batch.settled, batch.starts, tables
        fillers = _NO_TOKEN, -1, 0, 0, 0, 0, 0, batch.num_tokens
        sent = self._upload(arrays, [rows] * 7 + [rows + 1], fillers, fixed.rows if fixed else None)
        self.tokens, self.sequences, self.positions, self.blocks, self.table_starts = sent[:5]
        # These three are by sequence. There are `rows` sequences, and the padding ones are empty.
        self.slots, self.settled, self.starts = sent[5:8]
        self.block_tables = sent[8]
        if batch.pending_tokens:
            self.tokens.index_copy_(0, *batch.pending_tokens)
        self.paged: DevicePlan | None = None
        self._rounds: tuple[Workspace, list[DeviceRound]] | None = None
        self._split: tuple[int, list[Prompt], Remainder | None] | None = None

    def plan(self, geometry: Geometry) -> DevicePlan:
        if self.paged and self.paged.geometry == geometry:
            return self.paged
        # Rounded lengths let one plan serve the same decodes until one of them enters a new tile.
        # With dcp, that could add a deterministic range that has no keys, and is never written.
        is_exact = geometry.deterministic and geometry.dcp > 1
        unit, sequences = 1 if is_exact else geometry.narrow.keys * geometry.dcp, []
        for span in self._spans:
            length = self.batch.positions[span.start] + len(span)
            sequences.append((len(span), length + -length % unit * (len(span) == 1)))
        shape, fixed = self.batch.shape, self.fixed
        shares = bool(shape.shares_prefix) and geometry.wide.rows >= 2 * geometry.narrow.rows
        shared = self._shared_prefixes(geometry.wide.rows // 2) if shares else []
        has_wide = shares or shape.max_query_len > geometry.narrow.rows
        key = geometry, sequences, shared, self.rows, has_wide
        if fixed and fixed.planned and fixed.planned[0] == key:
            self.paged = fixed.planned[1]
            return self.paged

        *arrays, slots = plan_step(geometry, sequences, shared, self.rows)
        sizes: list[int] = []
        if fixed:
            narrow, wide, members = geometry.sizes(self.rows)
            sizes = [narrow * ITEM_FIELDS, wide * ITEM_FIELDS * has_wide, members, self.rows]
            sizes, slots = [*sizes, self.rows * MERGE_FIELDS], geometry.slots + self.rows
        sent = self._upload(arrays, sizes, [0, 0, 0, 0, -1], fixed.work if fixed else None)
        items = sent[0].view(-1, ITEM_FIELDS), sent[1].view(-1, ITEM_FIELDS)
        merges = sent[4].view(-1, MERGE_FIELDS)
        self.paged = DevicePlan(geometry, *items, sent[2], sent[3], merges, slots)
        if fixed:
            fixed.planned = key, self.paged
        return self.paged

    def split(self, min_tokens: int) -> tuple[list[Prompt], Remainder | None]:
        """Sets apart the sequences that have at least `min_tokens` new tokens."""
        if self._split and self._split[0] == min_tokens:
            return self._split[1:]
        batch, prompts, others, rows, remainder = self.batch, [], [], list[int](), None
        ends = pairwise([*batch.block_table_starts, len(batch.block_tables)])
        for span, (first, end) in zip(self._spans, ends, strict=True):
            start = batch.positions[span.start]
            if len(span) >= min_tokens:
                prompts.append(Prompt(span, start, self._tables[first:end]))
            else:
                others.append(([0] * len(span), start, batch.block_tables[first:end]))
                rows += span
        if prompts and others:
            own = DeviceBatch(Batch.of(others), len(rows), self._device)
            remainder = Remainder(upload(torch.tensor(rows), self._device), own)
        self._split = min_tokens, prompts, remainder
        return prompts, remainder

    def rounds(self, space: Workspace) -> list[DeviceRound]:
        """Plans the prompts that `split` has set apart."""
        assert self._split
        if not self._rounds or self._rounds[0] != space:
            self._rounds = space, []
            for own in plan_rounds(space, self._split[1], self.rows):
                arrays = own.blocks, own.filled, own.items, own.members, own.row_slots, own.merges
                blocks, filled, items, members, slots, merges = self._upload(arrays)
                tables = items.view(-1, ITEM_FIELDS), members, slots, merges.view(-1, MERGE_FIELDS)
                self._rounds[1].append(DeviceRound(blocks, filled, *tables, own.calls, own.slots))
        return self._rounds[1]

    def _shared_prefixes(self, max_tokens: int) -> list[SharedPrefix]:
        tables = {}
        for index, span in enumerate(self._spans):
            if len(span) <= max_tokens:
                first = self.batch.block_table_starts[index]
                count = self.batch.positions[span.start] // BLOCK_TOKENS
                tables[index] = self._tables[first : first + count]
        return list(shared_prefixes(tables, MIN_SHARED_BLOCKS))

    def _upload(
        self,
        arrays: Sequence,
        sizes: Sequence[int] = (),
        fillers: Sequence[int] = (),
        into: Tensor | None = None,
    ) -> list[Tensor]:
        """Uploads all arrays at once, each 16-byte aligned, as Triton specializes on alignment.

        The first ones are padded to `sizes`, with `fillers` or else with zeros.
        """
        sizes = [*sizes, *map(len, arrays[len(sizes) :])]
        starts = list(accumulate((size + -size % 4 for size in sizes), initial=0))
        joined = np.zeros(starts[-1], np.int32)
        for start, size, filler in zip(starts, sizes, fillers, strict=False):
            if filler:
                joined[start : start + size] = filler
        for start, values in zip(starts, arrays, strict=False):
            joined[start : start + len(values)] = values
        sent = upload(torch.from_numpy(joined), self._device, into)
        return [sent[start : start + size] for start, size in zip(starts, sizes, strict=False)]
