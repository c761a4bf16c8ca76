"""A cluster in one process: real workers, links, NIXL and HTTP, without Ray.

Tests reach inside it to cause faults at exact moments.
"""

import asyncio
import socket
import threading
from contextlib import AsyncExitStack, contextmanager

import httpx
import uvicorn

from baton.directory import Listing
from baton.specs import GroupSpec
from decode.policy import DecodePolicy
from engine.parallel.rank import Rank
from engine.replica import assemble
from prefill.policy import PrefillPolicy
from router.api.routes import build_app
from router.service import Service
from tests.support.http import eventually
from tests.support.ranks import MemoryBoard


class MemoryDirectory:
    def __init__(self):
        self._listings = {}

    def publish(self, listing):
        self._listings[listing.id] = listing

    def withdraw(self, worker):
        self._listings.pop(worker, None)

    def listings(self, known=()):
        return [listing for name, listing in self._listings.items() if name not in known]


def group(model, role, **changes):
    settings = {
        "name": role,
        "replicas": 1,
        "kv_blocks": 512,
        "threads": 2,
        "step_tokens": 64,
        "max_running": 32,
        "max_queued": 64,
        "transfer_timeout": 30,
    }
    return GroupSpec(role=role, model=model, **settings | changes)


def make_ranks(name, spec, policy):
    around = {"host": "127.0.0.1", "board": MemoryBoard(), "on_progress": lambda fraction: None}
    return [Rank(name, spec, policy, index, **around) for index in range(spec.layout.ranks)]


async def stop_ranks(ranks):
    await asyncio.gather(*(rank.stop() for rank in ranks))


class Rig:
    def __init__(self, *groups, make=make_ranks):
        self.groups, self._make = list(groups), make
        self.workers, self.shards = {}, {}
        self._stack = AsyncExitStack()

    @property
    def prefill(self):
        return self.workers["prefill-0"]

    @property
    def decode(self):
        return self.workers["decode-0"]

    async def __aenter__(self):
        directory = MemoryDirectory()
        for spec in self.groups:
            kind = PrefillPolicy if spec.role == "prefill" else DecodePolicy
            for index in range(spec.replicas):
                policy = kind(spec.step_tokens, spec.max_running, spec.max_queued)
                ranks = self._make(f"{spec.name}-{index}", spec, policy)
                self._stack.push_async_callback(stop_ranks, ranks)
                for number, info in enumerate(await assemble(ranks)):
                    name, size = info.peer.id, spec.layout.shards
                    self.shards[name] = ranks[number * size :][:size]
                    if worker := self.shards[name][0].worker:
                        self.workers[name] = worker
                        # Equal rates, so that placement does not depend on this machine's noise.
                        worker._measure = lambda tokens, seconds: None
                        worker._token_seconds, worker._step_seconds = 1e-3, 1e-2
                    directory.publish(Listing(name, info=info))
        self.service = Service(self.groups, directory)
        self._stack.callback(asyncio.create_task(self.service.watch()).cancel)
        await self._serve_http()
        await eventually(self.service.is_ready)
        return self

    async def __aexit__(self, kind, *_):
        try:
            if kind is None:
                await self.drained()
        finally:
            await self._stack.aclose()

    async def stop(self, name):
        del self.workers[name]
        await stop_ranks(self.shards[name])

    async def drained(self):
        """Blocks in use, leases, pulls and the router's counts all return to zero."""

        def held():
            loads = [(w.load(), len(w.exchange.pulls)) for w in self.workers.values()]
            loads += [(v.load, len(v.unanswered)) for v in self.service.fleet.workers.values()]
            counts = [x.running + x.waiting + x.blocks_in_use + x.leases + n for x, n in loads]
            return sum(counts) + len(self.service.fleet.generations)

        await eventually(lambda: not held())

    def post(self, prompt, **fields):
        """Starts a completion that is greedy unless told otherwise."""
        headers = fields.pop("headers", None)
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True} | fields
        return asyncio.create_task(self.http.post("/v1/completions", json=body, headers=headers))

    async def _serve_http(self):
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        config = uvicorn.Config(
            build_app(self.service), log_config=None, lifespan="off", timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))

        async def stop():
            server.should_exit = True
            await serving

        self._stack.push_async_callback(stop)
        client = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{self.port}", timeout=120, trust_env=False
        )
        self.http = await self._stack.enter_async_context(client)


@contextmanager
def paused(worker):
    """Holds the worker's engine inside its next step. Its links stay alive."""
    gate, run = threading.Event(), worker.runner.run

    def gated(spans):
        gate.wait()
        return run(spans)

    worker.runner.run = gated
    try:
        yield
    finally:
        worker.runner.run = run
        gate.set()
