"""Requests are split alike wherever their blocks end."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.api.batches.splitting import Lines, ListedObjects, in_utf8

TEXTS = st.text('\\"{}[],é\n', max_size=6)
VALUES = st.recursive(
    TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=5
)


def in_blocks(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


@given(st.lists(st.dictionaries(TEXTS, VALUES, max_size=3), max_size=3), st.integers(1, 40))
def test_listed_objects_are_cut_out_whole(objects, size):
    splitter, data = ListedObjects(), json.dumps({"a]": "{", "requests": objects}).encode()
    found = [each for block in in_blocks(data, size) for each in splitter.feed(block)]
    assert found == [json.dumps(each).encode() for each in objects]
    assert json.loads(splitter.outline) == {"a]": "{", "requests": [{}] * len(objects)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
async def test_lines_keep_their_numbers_in_any_encoding(encoding, end):
    data = end.join(['{"a": "😀\u2028"}', "", " \t", '\ufeff{"b": 1}', "{}"]).encode(encoding)

    async def blocks(size):
        for block in in_blocks(data, size):
            yield block

    for size in (4, 5, 7, 1000):
        lines = Lines()
        found = [line async for block in in_utf8(blocks(size)) for line in lines.feed(block)]
        expected = [(1, '{"a": "😀\u2028"}'.encode()), (4, b'{"b": 1}'), (5, b"{}")]
        assert [*found, *lines.feed(b"\n")] == expected
