from collections import defaultdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from engine.kernels.cuda.tiles import Sequences, Tiling, cut, slots_for


def cut_up(pairs, tiling):
    """Takes each sequence's number of new tokens and the position of the first."""
    counts, positions = np.array(pairs, np.int64).reshape(-1, 2).T
    return cut(Sequences(np.cumsum(counts) - counts, counts, positions, counts * 0), tiling, 0)


@given(
    st.lists(st.tuples(st.integers(1, 40), st.sampled_from([0, 15, 63, 64, 999, 262_143]))),
    st.sampled_from([1, 3, 16]),
    st.integers(1, 200),
)
def test_each_query_sees_each_of_its_keys_once_within_the_reserved_slots(pairs, heads, target):
    tiling = Tiling(16, heads, 64, target, 4, 2)
    items, merges = cut_up(pairs, tiling)
    ranges, slots = defaultdict(list), defaultdict(list)
    for first, count, _, _, begin, end, slot, splits in items.tolist():
        for row in range(count):
            ranges[first + row].append((begin, end))
            if splits > 1:
                slots[first + row].append(slot + row * splits)

    positions = [start + row for count, start in pairs for row in range(count)]
    assert len(ranges) == len(positions)
    for row, position in enumerate(positions):
        begins, ends = zip(*sorted(ranges[row]), strict=True)
        assert begins == (0, *ends[:-1])
        assert position < ends[-1] <= position + tiling.rows
    merged = {row: [*range(slot, slot + splits)] for row, slot, splits, _ in merges.tolist()}
    assert merged == {row: sorted(own) for row, own in slots.items()}
    used = [slot for own in slots.values() for slot in own]
    assert len(set(used)) == len(used)
    assert all(slot < slots_for(tiling) for slot in used)
    assert len(items) <= target + sum(-(-count // tiling.rows) for count, _ in pairs)


def test_one_long_context_is_split_and_short_ones_beside_it_are_not():
    items, merges = cut_up([(1, 100)] * 20 + [(1, 100_000)], Tiling(16, 4, 64, 50, 4, 2))
    assert merges[:, [0, 2]].tolist() == [[20, 48]]
    assert len(items) == 20 + 48
