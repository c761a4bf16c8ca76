"""Follows the router's memory over requests that share no session, salt, prompt or schema."""

import asyncio
from dataclasses import dataclass
from typing import Any

from bench.chaos.tenants import Tenants, short_chat
from bench.common.load import send_all

_STREAMS, _PARTS = 16, 10


@dataclass
class Distinct:
    requests: int
    failed: list[str]
    mebibytes: list[float]  # the router's, after each tenth


async def run_distinct(tenants: Tenants, requests: int, seed: str) -> Distinct:
    target, size, found = tenants.target(), requests // _PARTS, Distinct(requests, [], [])
    target.keep_alive = True
    for part in range(_PARTS):
        bodies = (_request(f"{seed}/{part}/{number}", number) for number in range(size))
        found.failed += [s.error for s in await send_all(target, bodies, _STREAMS) if s.error]
        await asyncio.sleep(0.5)
        found.mebibytes.append(tenants.router.memory_info().rss / 2**20)
    return found


def _request(name: str, number: int) -> dict[str, Any]:
    fields: dict[str, Any] = {"max_tokens": 1, "prompt_cache_key": name}
    if number % 2:
        fields["cache_salt"] = name
    if number % 10 == 0:
        fields["guided_json"] = {"properties": {name: {"type": "string", "pattern": f"^{name}"}}}
    return short_chat(name, **fields)
