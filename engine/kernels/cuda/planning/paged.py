"""Plans a step's paged attention: which rows and keys each program takes. It needs no device."""

from typing import NamedTuple

from baton.blocks import BLOCK_TOKENS
from engine.kernels.cuda.planning.prefixes import SharedPrefix
from engine.kernels.cuda.planning.tiles import ITEM_FIELDS, Tile, Tiling, Work

RANGE = 512  # in deterministic mode, keys are summed in ranges of this many, and those in order


class Geometry(NamedTuple):
    """What a plan depends on, besides the batch."""

    narrow: Tiling  # for sequences whose new tokens fit in one narrow tile, such as decodes
    wide: Tiling  # for prompts and shared prefixes
    slots: int  # the most partial results that a step may have, beyond one for each token
    deterministic: bool = False
    dcp: int = 1
    dcp_rank: int = 0
    is_mla: bool = False

    def unit(self, tiling: Tiling) -> int:
        return RANGE if self.deterministic else tiling.keys

    def local_keys(self, tokens: int) -> int:
        """How many of a sequence's first `tokens` this rank holds."""
        rounds, rest = divmod(tokens, self.dcp * BLOCK_TOKENS)
        own = min(max(rest - self.dcp_rank * BLOCK_TOKENS, 0), BLOCK_TOKENS)
        return rounds * BLOCK_TOKENS + own

    def sizes(self, rows: int) -> tuple[int, int, int]:
        """The most narrow items, wide items and members that a step of `rows` tokens may have."""
        narrow, wide = self.narrow, self.wide
        prompts, prefixes = rows // wide.rows + rows // (narrow.rows + 1), rows // 8 + 4
        return rows + narrow.target, prompts + prefixes + wide.target, 4 * rows


class Plan(NamedTuple):
    narrow: list[int]
    wide: list[int]
    members: list[int]
    row_slots: list[int]
    merges: list[int]
    slots: int


def plan_step(
    geometry: Geometry, sequences: list[tuple[int, int]], shared: list[SharedPrefix], rows: int
) -> Plan:
    """`sequences` has each one's new tokens and length. `rows` includes the padding."""
    limits, divisor = (*geometry.sizes(rows), geometry.slots + rows), 1
    while True:
        plan = _plan(geometry, sequences, shared, rows, divisor)
        items = len(plan.narrow) // ITEM_FIELDS, len(plan.wide) // ITEM_FIELDS
        if all(map(int.__le__, (*items, len(plan.members), plan.slots), limits)):
            return plan
        # With no sharing and no splits, every plan fits.
        shared, divisor = [], divisor if shared else 2 * divisor


def _plan(
    geometry: Geometry,
    sequences: list[tuple[int, int]],
    shared: list[SharedPrefix],
    rows: int,
    divisor: int,
) -> Plan:
    narrow, wide, tokens = geometry.narrow, geometry.wide, 0
    spans = [range(tokens, tokens := tokens + count) for count, _ in sequences]
    begins = [0] * len(spans)
    narrow_tiles: list[Tile] = []
    wide_tiles: list[Tile] = []
    unit = max(geometry.unit(narrow), geometry.unit(wide))
    for members, blocks in shared:
        begin, end = begins[members[0]], blocks * BLOCK_TOKENS // geometry.dcp // unit * unit
        own = [row for index in members for row in spans[index]] if end > begin else []
        for first in range(0, len(own), wide.rows):
            wide_tiles.append(Tile(own[first : first + wide.rows], begin, end, is_whole=False))
        for index in members:
            begins[index] = end
    for span, (count, length), begin in zip(spans, sequences, begins, strict=True):
        tiling, tiles = (narrow, narrow_tiles) if count <= narrow.rows else (wide, wide_tiles)
        # Deterministic MLA adds its ranges up in a slot, and so always needs the merge.
        is_whole = not begin and not (geometry.deterministic and geometry.is_mla)
        for first in range(0, count, tiling.rows):
            end = geometry.local_keys(length - max(count - first - tiling.rows, 0))
            tiles.append(Tile(span[first : first + tiling.rows], begin, end, is_whole))

    work = Work(rows)
    wide_items, narrow_items = (
        work.cut(own, t.target // divisor, geometry.unit(t), fixed=geometry.deterministic)
        for t, own in ((wide, wide_tiles), (narrow, narrow_tiles))
    )
    row_slots, merges, slots = work.assign_slots(0)
    for row in range(tokens, rows):  # a padding token is a merge of no splits, which writes zeros
        merges += row, 0, 0, 0
    return Plan(narrow_items, wide_items, work.members, row_slots, merges, slots)
