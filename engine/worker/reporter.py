"""Builds the frame that each router gets after a step: its notices, KV events and the load."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from itertools import filterfalse
from typing import Protocol

from baton.hashing import promised_hashes
from baton.messages import CachedPrefix, Changes, Frame, KVEvents, Load, Notice, Prefetch, Submit
from baton.rates import Tier
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.offload import OffloadManager
from engine.scheduler.scheduler import Scheduler

_MAX_SESSIONS = 10_000  # in the snapshot that a new router gets


class RouterLink(Hashable, Protocol):
    def send(self, message: Frame) -> None: ...


class Reporter:
    def __init__(
        self, scheduler: Scheduler, tiers: dict[Tier, BlockPool], states: OffloadManager | None
    ) -> None:
        self._scheduler = scheduler
        self._pools: dict[Tier, BlockPool] = {"device": scheduler.pool, **tiers}
        self._states: dict[Tier, BlockPool] = (
            {"device": states.pool, **states.pools} if states else {}
        )
        self._loads: dict[RouterLink, Load | None] = {}  # what each router was last told
        self._owners: dict[str, RouterLink] = {}
        self._promises: dict[str, list[bytes]] = {}
        self._sessions: OrderedDict[bytes, float] = OrderedDict()
        self._events = KVEvents(1)

    def add_request(self, submit: Submit | Prefetch, router: RouterLink) -> None:
        """Call it once the scheduler has accepted or refused the request."""
        self._owners[submit.request] = router
        if not self._scheduler.has(submit.request):
            return
        first = max(submit.found_blocks, self._scheduler.count_usable(submit.hashes))
        if isinstance(submit, Submit) and (promised := promised_hashes(submit, first)):
            self._promises[submit.request] = self._events.promised[submit.request] = promised
        for session, time in submit.sessions.items():
            self._events.sessions[session] = self._sessions[session] = time
            self._sessions.move_to_end(session)
            if len(self._sessions) > _MAX_SESSIONS:
                self._sessions.popitem(last=False)

    def add_returns(self, anchors: list[bytes], request: str) -> None:
        self._events.returned.update(dict.fromkeys(anchors, request))

    def send_snapshot(self, router: RouterLink, load: Load) -> None:
        self.report(load)  # so that no event repeats what the snapshot holds
        self._loads[router] = load
        cached, checkpoints = (
            {tier: Changes(pool.hashes(), []) for tier, pool in pools.items()}
            for pools in (self._pools, self._states)
        )
        events = KVEvents(self._events.number - 1, cached, dict(self._promises), snapshot=True)
        events.sessions, events.checkpoints = dict(self._sessions), checkpoints
        router.send(Frame([], events, load))

    def remove(self, router: RouterLink) -> list[str]:
        """Returns the requests that the router leaves behind."""
        self._loads.pop(router, None)
        return [request for request, owner in self._owners.items() if owner is router]

    def offer(self, hot: list[CachedPrefix], load: Load) -> None:
        """Offers hot prefixes to one router only, so that each prefix is migrated once."""
        self.report(load)
        if router := next(iter(self._loads), None):
            router.send(Frame([], None, load, hot))

    def report(self, load: Load, *, is_heartbeat: bool = False) -> None:
        """Sends at most one frame to each router."""
        events = self._take_events()
        addressed: defaultdict[RouterLink | None, list[Notice]] = defaultdict(list)
        for notice in self._scheduler.take_notices():
            addressed[self._owners.get(notice.request)].append(notice)
        for request in list(filterfalse(self._scheduler.has, self._owners)):
            del self._owners[request]
        for router, last_load in self._loads.items():
            if is_heartbeat or events or router in addressed or load != last_load:
                self._loads[router] = load
                router.send(Frame(addressed[router], events, load))  # type: ignore[arg-type]

    def _take_events(self) -> KVEvents | None:
        events = self._events
        events.tiers, events.checkpoints = _changes(self._pools), _changes(self._states)
        events.settled = [r for r in self._promises if not self._scheduler.is_prefilling(r)]
        for request in events.settled:
            del self._promises[request]
        has_changes = events.tiers or events.checkpoints or events.returned
        if not (has_changes or events.promised or events.settled or events.sessions):
            return None
        self._events = KVEvents(events.number + 1)
        return events


def _changes(pools: dict[Tier, BlockPool]) -> dict[Tier, Changes]:
    taken = ((tier, pool.take_changes()) for tier, pool in pools.items())
    return {tier: Changes(*changes) for tier, changes in taken if any(changes)}
