import asyncio
import json
from itertools import count
from types import SimpleNamespace

import pytest

from router.api.http.uploads import count_containers
from router.errors import RequestError
from router.pacing import BURST_CALLS, BYTES_PER_SECOND, CALLS_PER_SECOND, FREE_BYTES, Pacer

A_MINUTE = FREE_BYTES + 60 * BYTES_PER_SECOND


async def test_large_bodies_are_spaced_out_only_beside_another_account():
    pacer = Pacer()
    for _ in range(3):
        pacer.see("large")
        await pacer.wait("large", A_MINUTE)
    for account, size in (("other", A_MINUTE // 100), ("large", FREE_BYTES), ("large", A_MINUTE)):
        pacer.see(account)
        await pacer.wait(account, size)
    with pytest.raises(RequestError, match="too fast") as refusal:
        await pacer.wait("large", A_MINUTE)
    assert 50 < refusal.value.retry_after <= 60
    for _ in range(2):
        with pytest.raises(RequestError) as refusal:
            await pacer.wait_with("large", A_MINUTE)
    assert 110 < refusal.value.retry_after <= 120
    await pacer.wait("other")


async def test_a_flood_of_calls_takes_turns_only_beside_another_account(monkeypatch):
    async def sleep(seconds):
        waits.append(seconds)

    pacer, waits = Pacer(), []
    monkeypatch.setattr(asyncio, "sleep", sleep)
    monkeypatch.setattr("router.pacing.time", SimpleNamespace(monotonic=lambda: 0))
    pacer.see("flood")
    for _ in range(10_000):
        await pacer.admit("flood")
    assert waits == []
    pacer.see("other")
    with pytest.raises(RequestError, match="calls come too fast"):
        for admitted in count():  # noqa: B007
            await pacer.admit("flood")
    assert admitted == pytest.approx(BURST_CALLS + 5 * CALLS_PER_SECOND, abs=2)
    assert waits[CALLS_PER_SECOND - 1] == pytest.approx(1, abs=0.01)
    pacer.see("flood")
    waits.clear()
    await pacer.admit("other")
    assert waits == []


@pytest.mark.parametrize("size", [1, 2, 3, 1000])
async def test_brackets_in_strings_are_not_containers_wherever_a_slice_ends(size, monkeypatch):
    monkeypatch.setattr("router.api.http.uploads._SLICE_BYTES", size)
    texts = ["[{", "\\", '"[', '\\"{', "\\\\", "\n["]
    body = json.dumps([{text: [text]} for text in texts]).encode()
    assert await count_containers(bytearray(body)) == 1 + 2 * len(texts)
