"""Plans unpaged attention: cuts the prompts' keys into rounds that each fit in the workspace."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from baton.blocks import BLOCK_TOKENS
from engine.kernels.cuda.planning.tiles import CONTINUES, RESUMES, Tile, Tiling, Work

_MIN_SPLIT_KEYS = 512  # a shorter split costs more to merge than it saves


class Prompt(NamedTuple):
    rows: range
    start: int  # the position of its first row
    block_table: np.ndarray


class Workspace(NamedTuple):
    """What a plan depends on, besides the batch."""

    keys: int
    tiling: Tiling
    dcp: int
    # cuDNN plans again for each new shape, so it gets only these rows, and these counts of keys.
    library_rows: int
    library_keys: tuple[int, ...]  # in descending order


class LibraryCall(NamedTuple):
    """Rows that see all of some keys, so that no mask is needed."""

    rows: slice
    keys: slice  # of the workspace
    resumes: bool


class Round(NamedTuple):
    blocks: np.ndarray  # what the workspace holds
    filled: np.ndarray  # how many tokens each of those blocks has
    calls: list[LibraryCall]
    items: list[int]
    members: list[int]
    row_slots: list[int]
    merges: list[int]
    slots: int


class _Chunk(NamedTuple):
    prompt: Prompt
    begin: int
    end: int
    offset: int  # in the workspace
    size: int  # there, with padding


def plan_rounds(space: Workspace, prompts: list[Prompt], rows: int) -> list[Round]:
    return [_plan_round(space, chunks, rows) for chunks in _pack(space, prompts)]


def _pack(space: Workspace, prompts: list[Prompt]) -> Iterator[list[_Chunk]]:
    """Chunks are whole tiles of keys, and have equally many blocks from each rank."""
    unit = math.lcm(space.tiling.keys, space.dcp * BLOCK_TOKENS)
    room, offset = max(space.keys // unit, 1) * unit, 0
    chunks: list[_Chunk] = []
    for prompt in prompts:
        length = prompt.start + len(prompt.rows)
        for begin in range(0, length, room):
            end = min(begin + room, length)
            size = -((begin - end) // unit) * unit
            if offset + size > room:
                yield chunks
                chunks, offset = [], 0
            chunks.append(_Chunk(prompt, begin, end, offset, size))
            offset += size
    yield chunks


def _plan_round(space: Workspace, chunks: list[_Chunk], rows: int) -> Round:
    blocks, filled, calls, tiles = [], [], [], list[Tile]()
    for chunk in chunks:
        firsts = np.arange(chunk.begin, chunk.begin + chunk.size, BLOCK_TOKENS)
        blocks.append(chunk.prompt.block_table.take(firsts // BLOCK_TOKENS, mode="clip"))
        filled.append((chunk.end - firsts).clip(0, BLOCK_TOKENS))
        for first in range(0, len(chunk.prompt.rows), space.library_rows):
            slab = chunk.prompt.rows[first : first + space.library_rows]
            own = list(_library_calls(space, chunk, slab))
            begin = chunk.begin + own[-1].keys.stop - chunk.offset if own else chunk.begin
            calls += own
            tiles += _tiles(space.tiling, chunk, slab, begin)
    work, unit = Work(rows), math.lcm(space.tiling.keys, _MIN_SPLIT_KEYS)
    items = work.cut(tiles, space.tiling.target, unit)
    row_slots, merges, slots = work.assign_slots(rows)
    joined = np.concatenate(blocks), np.concatenate(filled)
    return Round(*joined, calls, items, work.members, row_slots, merges, slots)


def _library_calls(space: Workspace, chunk: _Chunk, slab: range) -> Iterator[LibraryCall]:
    position, begin = chunk.prompt.start + slab.start - chunk.prompt.rows.start, chunk.begin
    for size in space.library_keys if len(slab) == space.library_rows else ():
        while begin + size <= min(chunk.end, position):
            offset = chunk.offset + begin - chunk.begin
            yield LibraryCall(slice(slab.start, slab.stop), slice(offset, offset + size), begin > 0)
            begin += size


def _tiles(tiling: Tiling, chunk: _Chunk, slab: range, begin: int) -> Iterator[Tile]:
    for first in range(0, len(slab), tiling.rows):
        rows = slab[first : first + tiling.rows]
        length = chunk.prompt.start + rows.stop - chunk.prompt.rows.start
        if begin < (end := min(chunk.end, length)):
            flags = RESUMES * (begin > 0) | CONTINUES * (end < length)
            yield Tile(rows, begin, end, not flags, flags, chunk.offset - chunk.begin)
