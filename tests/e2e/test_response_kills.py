"""Routers and the whole cluster are SIGKILLed while background responses stream."""

import asyncio
from contextlib import suppress

import httpx
import psutil
import pytest
import yaml

from tests.e2e.test_kills import kill
from tests.support.databases import make_key, query
from tests.support.responses import check_whole, events_of
from tests.support.rig import Rig, group
from tests.support.server import Server

TOKENS, SEEDS = 1500, (1, 2, 3)
ASK = {"input": "Go on.", "max_output_tokens": TOKENS, "ignore_eos": True, "temperature": 1}


class Follower:
    """Reconnects after its last event whenever its stream breaks, as a client would."""

    def __init__(self, response):
        self.path, self.events = f"/v1/responses/{response}", []

    @property
    def has_ended(self):
        return bool(self.events) and self.events[-1]["type"] == "response.incomplete"

    async def read(self, http, more):
        """Returns once it has `more` further events, or all of them."""
        goal = len(self.events) + more
        while True:
            params = {"stream": True, "starting_after": len(self.events) - 1}
            with suppress(httpx.TransportError):
                async with http.stream("GET", self.path, params=params) as reply:
                    assert reply.status_code in (200, 502, 503, 504)
                    async for line in reply.aiter_lines():
                        self.events += events_of(line + "\n\n")
                        if self.has_ended or len(self.events) >= goal:
                            return
            await asyncio.sleep(0.2)


@pytest.mark.slow
async def test_no_delivered_response_or_event_is_lost_and_each_is_billed_once(
    tiny, tmp_path, location
):
    headers = {"authorization": f"Bearer {make_key(location, 'acme')}"}
    groups = [{"role": "decode", "kv_memory": "64MiB"}]
    model = {"source": tiny.folder, "name": tiny.name, "dtype": tiny.dtype, "groups": groups}
    config = {"models": [model], "routers": 2, "database": location, "queue": {"lease_seconds": 2}}
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))

    def client(url):
        return httpx.AsyncClient(base_url=url, headers=headers, timeout=120, trust_env=False)

    async def post(**fields):
        return (await http.post("/v1/responses", json=ASK | fields)).raise_for_status().json()

    async def read(more):
        await asyncio.gather(*(follower.read(http, more) for follower in followers))

    with Server(tmp_path, "--config", "cluster.yaml") as server:
        async with client(server.url) as http:
            followers = [Follower((await post(background=True, seed=s))["id"]) for s in SEEDS]
            await read(5)
            stored = await post(max_output_tokens=1)
            kill(server.routers())
            lost = dict(query(location, "SELECT id, holder FROM response_runs"))
            assert len(lost) == len(SEEDS) and all(lost.values())
            [(delivered,)] = query(location, "SELECT max(events) FROM response_steps")
            await read(delivered)  # more than the first routers had stored
            kill([psutil.Process(server.process.pid), *server.descendants()])
            heirs = dict(query(location, "SELECT id, holder FROM response_runs"))
            assert heirs.keys() == lost.keys() and not set(heirs.values()) & set(lost.values())

    # Only the database is left. A second `baton serve` would double the test's time.
    async with Rig(group(tiny, "decode"), database=location) as rig:
        async with client(rig.http.base_url) as http:
            _, *unbroken = await asyncio.gather(read(10 * TOKENS), *(post(seed=s) for s in SEEDS))
            assert (await http.get(f"/v1/responses/{stored['id']}")).json() == stored
            await post(max_output_tokens=1, previous_response_id=stored["id"])
            for follower, expected in zip(followers, unbroken, strict=True):
                check_whole(follower.events)
                response = follower.events[-1]["response"]
                assert response["output"][0]["content"] == expected["output"][0]["content"]
                again = await http.get(follower.path, params={"stream": True})
                assert events_of(again.text) == follower.events
                assert (await http.delete(follower.path)).json()["deleted"]
        await rig.service.ledger.flush()
    bills = query(location, f"SELECT id FROM usage WHERE output_tokens = {TOKENS}")
    assert {f"resp_{name}" for (name,) in bills} == {*lost, *(each["id"] for each in unbroken)}
    [(total,)] = query(location, "SELECT sum(output_tokens) FROM daily_usage")
    assert total - 2 * len(SEEDS) * TOKENS in (1, 2)  # a kill may lose the first request's entry
