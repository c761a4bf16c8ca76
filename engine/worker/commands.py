"""Handles the routers' commands. Pure: commands and ticks go in, frames and pulls come out."""

from baton.blocks import BLOCK_TOKENS
from baton.messages import (
    Abort,
    Command,
    Contention,
    Keep,
    Load,
    Lost,
    Prefetch,
    Release,
    Resync,
    SetRole,
    Submit,
)
from baton.specs import Role
from engine.scheduler.retention import Retention
from engine.worker.core import EngineCore
from engine.worker.reporter import Reporter, RouterLink
from kvtransfer.messages import Open

TICK_SECONDS = 0.5  # between heartbeats, and so how late a deadline may be noticed
_STALL_SECONDS = 2  # if requests wait this long while none runs, leases have filled the pool
_DRAINED_SECONDS = 2  # of idleness, since a peer may still be about to lease migrating blocks


class CommandHandler:
    """The caller must plan again after each call."""

    def __init__(self, core: EngineCore) -> None:
        self._core, self._scheduler = core, core.scheduler
        self._reporter = Reporter(core.scheduler, core.offload.pools, core.state_offload)
        self._retention = Retention(core.offload, core.state_offload, core.now)
        self._contended: set[RouterLink] = set()  # the routers that report contention
        self._is_draining = False
        self._role: Role = "decode"
        self._role_changes = 0
        self._stalled_seconds = self._idle_seconds = 0.0

    @property
    def is_drained(self) -> bool:
        return self._is_draining and self._idle_seconds >= _DRAINED_SECONDS

    def handle(self, router: RouterLink, command: Command) -> None:
        match command:
            case Submit() | Prefetch():
                self._add_request(router, command)
            case Abort():
                self._scheduler.abort(command.request, command.choice)
            case Keep():
                self._retention.keep(command)
            case Release():
                self._retention.release(command.anchor)
            case Contention():
                (self._contended.add if command.is_contended else self._contended.discard)(router)
                self._core.budget.is_contended = bool(self._contended)
            case Lost():
                self._core.exchange.pulls.holder_lost(command.worker)
            case SetRole():
                self._role_changes += command.role != self._role  # several routers may ask
                self._role = command.role
                self.report()
            case Resync():
                self._reporter.send_snapshot(router, self._load())

    def leave(self, router: RouterLink) -> None:
        """Aborts the requests of a router whose link has closed."""
        self.handle(router, Contention(False))
        for request in self._reporter.remove(router):
            self._scheduler.abort(request)

    def drain(self) -> None:
        """Asks the routers to migrate this worker's requests. Late arrivals are still accepted."""
        self._is_draining, self._idle_seconds = True, 0
        prefixes = self._scheduler.kv_cache.hot_prefixes.cached_in(self._scheduler.pool)
        self._reporter.offer(prefixes, self._load())

    def report(self) -> None:
        self._retention.advance(self._scheduler.is_prefilling)
        self._reporter.report(self._load())

    def tick(self) -> Load:
        """Call it every `TICK_SECONDS`. It sends a heartbeat, and returns the load."""
        load = self._load()
        self._reporter.report(load, is_heartbeat=True)
        self._core.budget.tick(TICK_SECONDS, has_interactive=bool(load.running or load.waiting))
        is_stalled = load.waiting and not load.running
        self._stalled_seconds = self._stalled_seconds + TICK_SECONDS if is_stalled else 0
        if self._stalled_seconds >= _STALL_SECONDS:
            self._scheduler.drop_waiting_prefills()
        self._idle_seconds += TICK_SECONDS
        return load

    def _load(self) -> Load:
        load = self._core.load()
        load.is_draining, load.role = self._is_draining, self._role
        load.role_changes = self._role_changes
        if load.leases or not self._scheduler.is_idle:
            self._idle_seconds = 0
        return load

    def _add_request(self, router: RouterLink, command: Submit | Prefetch) -> None:
        hashes, promise, image = command.hashes[: command.found_blocks], None, None
        if isinstance(command, Submit):
            is_accepted = self._scheduler.submit(command, self._core.matchers(command))
            self._reporter.add_returns(self._retention.claim(command), command.request)
            # The last image may end in a partial block, so its final embeddings are pulled too.
            begun = [i.digest for i in command.images if i.start < len(hashes) * BLOCK_TOKENS]
            promise, image = command.promise, begun[-1] if begun else None
        else:
            is_accepted = self._scheduler.prefetch(command)
        if is_accepted and command.source:
            self._core.exchange.pull(command.source, Open(command.request, hashes, promise), image)
        self._reporter.add_request(command, router)
        self.report()
