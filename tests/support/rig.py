"""A cluster in one process: real workers, links, NIXL and HTTP, without Ray.

Tests reach inside it to cause faults at exact moments.
"""

import asyncio
import socket
import threading
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from types import SimpleNamespace

import httpx
import uvicorn
from msgspec.structs import replace

from baton.directory import Listing
from baton.rates import Rates
from baton.specs import Failover, GroupSpec
from decode.policy import AutoPolicy, DecodePolicy
from engine.executor.rank import Rank
from engine.executor.replica import assemble
from prefill.policy import PrefillPolicy
from router.api.app import build_app
from router.background_tasks import run_background_tasks
from router.placement.affinity import session_key
from router.service import Service
from router.settings import Settings
from tests.support.databases import fresh_sqlite
from tests.support.http import eventually
from tests.support.ranks import MemoryStore
from tests.support.submits import make_submit, prompt

RATES = Rates(1e-2, 1e-3, 1e-7, 1e-3, 1e-7, 2e-3, 1e-5, 1e-6, 1e-5, 1e-7, 1e-7)


class MemoryDirectory:
    def __init__(self):
        self._listings, self.pressures, self._snapshots = {}, {}, {}

    def publish(self, listing):
        self._listings[listing.id] = listing

    def withdraw(self, worker):
        self._listings.pop(worker, None)

    def listings(self, known=()):
        return [listing for name, listing in self._listings.items() if name not in known]

    def report(self, router, pressures):
        self.pressures[router] = pressures

    def post(self, key, snapshot, *, may_replace=True):
        if may_replace or key not in self._snapshots:
            self._snapshots[key] = snapshot

    def delete_snapshot(self, key):
        self._snapshots.pop(key, None)

    def snapshot_keys(self):
        return list(self._snapshots)

    def snapshot(self, key):
        return self._snapshots.get(key)


def group(model, role, **changes):
    settings = {
        "name": role,
        "replicas": 1,
        "kv_blocks": 512,
        "state_slots": 48 if model.state else 0,
        "threads": 2,
        "step_tokens": 64,
        "max_running": 32,
        "max_queued": 64,
        "transfer_timeout": 30,
    }
    return GroupSpec(role=role, model=model, **settings | changes)


def impatient(model):
    """Returns a model whose requests do not wait for a lost worker to be replaced."""
    return replace(model, failover=Failover(wait_seconds=0))


def make_ranks(name, spec, policy):
    options = {"host": "127.0.0.1", "store": MemoryStore(), "on_progress": lambda fraction: None}
    return [Rank(name, spec, policy, index, **options) for index in range(spec.layout.ranks)]


async def stop_ranks(ranks):
    await asyncio.gather(*(rank.stop() for rank in ranks))


class Rig:
    def __init__(self, *groups, make=make_ranks, **settings):
        """Keywords are the routers' settings."""
        self.settings = Settings(
            **settings | {"database": settings.get("database") or fresh_sqlite()}
        )
        self.groups, self._make = list(groups), make
        self.workers, self.shards, self.router_tasks = {}, {}, {}
        self.directory, self._stack = MemoryDirectory(), AsyncExitStack()

    @property
    def prefill(self):
        return self.workers["prefill-0"]

    @property
    def decode(self):
        return self.workers["decode-0"]

    async def __aenter__(self):
        for spec in self.groups:
            for index in range(spec.replicas):
                await self.start(f"{spec.name}-{index}", spec)
        self.service, self.http = await self.start_router()
        return self

    async def start(self, replica, spec):
        limits = spec.step_tokens, spec.max_running, spec.max_queued
        kind = AutoPolicy if spec.role == "auto" else DecodePolicy
        decode = kind(*limits, draft_tokens=spec.draft_tokens)
        ranks = self._make(replica, spec, decode if spec.can_decode else PrefillPolicy(*limits))
        self._stack.push_async_callback(stop_ranks, ranks)
        for number, info in enumerate(await assemble(ranks)):
            name, size = info.peer.id, spec.layout.shards
            self.shards[name] = ranks[number * size :][:size]
            if worker := self.shards[name][0].worker:
                self.workers[name] = worker
                # Equal rates, so that placement does not depend on this machine's noise.
                worker.calibration.learn = lambda seconds, **amounts: None
                worker.calibration.rates, worker.calibration.shortest_step = RATES, 0
            self.directory.publish(Listing(name, info=info))

    async def start_router(self):
        """Returns the router's service, and an HTTP client for it."""
        service = Service(self.groups, self.directory, self.settings)
        self._stack.callback(service.database.close)
        self._stack.push_async_callback(service.observer.close)
        self.router_tasks[service] = asyncio.create_task(run_background_tasks(service))
        self._stack.push_async_callback(self.stop_tasks, service)
        http = await self._serve_http(service)
        await eventually(service.is_ready)
        return service, http

    async def stop_tasks(self, service):
        """To workers and the queue, the router is then dead. Raises what a duty has raised."""
        self.router_tasks[service].cancel()
        with suppress(asyncio.CancelledError):
            await self.router_tasks[service]

    async def __aexit__(self, kind, *_):
        try:
            if kind is None:
                await self.drained()
        finally:
            await self._stack.aclose()

    async def stop(self, name):
        del self.workers[name]
        await stop_ranks(self.shards[name])

    async def restart(self, name, spec):
        await self.stop(name)
        await eventually(lambda: name not in self.directory._listings)
        await self.start(name, spec)
        await eventually(lambda: name in self.service.fleet.workers)

    async def drained(self):
        """Waits until blocks in use, leases, pulls and the router's counts are all zero."""

        def held():
            loads = [(w.load(), len(w.exchange.pulls)) for w in self.workers.values()]
            loads += [
                (v.load, len(v.unanswered) + len(v.promised))
                for v in self.service.fleet.workers.values()
            ]
            counts = [x.running + x.waiting + x.blocks_in_use + x.leases + n for x, n in loads]
            counts += [load.states_in_use for load, _ in loads]
            counts += [bool(load.background) for load, _ in loads]
            memory = self.service.memory
            return sum(counts) + len(self.service.fleet.generations) + memory.size - memory.free

        await eventually(lambda: not held())

    def session_key(self, session):
        return session_key(self.groups[0].model.name, "default", session)

    def post(self, prompt, **fields):
        """Starts a completion that is greedy unless told otherwise."""
        headers, http = fields.pop("headers", None), fields.pop("http", self.http)
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True} | fields
        return asyncio.create_task(http.post("/v1/completions", json=body, headers=headers))

    async def _serve_http(self, service):
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        config = uvicorn.Config(
            build_app(service), log_config=None, lifespan="off", timeout_graceful_shutdown=1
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
        return await self._stack.enter_async_context(client)


@contextmanager
def paused(*workers):
    """Holds each worker's engine inside its next step. Its links stay alive."""
    gate, runs = threading.Event(), [worker.runner.run for worker in workers]
    for worker, run in zip(workers, runs, strict=True):
        worker.runner.run = lambda spans, run=run: gate.wait() and run(spans)
    try:
        yield
    finally:
        for worker, run in zip(workers, runs, strict=True):
            worker.runner.run = run
        gate.set()


@asynccontextmanager
async def overloaded(rig, name):
    """Fills a worker's batch with stalled decodes, and waits until the router sees that load."""
    worker, requests = rig.workers[name], [f"load {index}" for index in range(30)]
    with paused(worker):
        for request in requests:
            worker.scheduler.submit(make_submit(request, prompt(40, request), 99))
        worker.wake()
        await eventually(lambda: rig.service.fleet.workers[name].load.decodes == 30)
        yield
        for request in requests:
            worker.scheduler.abort(request)


def count_computed(rig):
    """Returns an object whose `pop` counts the tokens that were computed since the last `pop`."""
    counts = []
    for worker in rig.workers.values():

        def counted(batch, rows, broadcast=worker.runner.broadcast):
            counts.append(len(batch.tokens))
            broadcast(batch, rows)

        worker.runner.broadcast = counted
    return SimpleNamespace(pop=lambda: sum(counts.pop() for _ in counts[:]))
