"""Counts this router's requests, publishes the counts, and reads the cluster's totals."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import TypeVar

from baton.directory import Counts, Directory
from router.dispatch.counters import IN_FLIGHT, Counters, add_up
from router.dispatch.dispatcher import Dispatcher
from router.telemetry.counter_store import CounterStore, Totals
from router.telemetry.record import Record

logger = logging.getLogger(__name__)

_PUBLISH_SECONDS, _TIMEOUT_SECONDS = 1, 3
_SUM_EVERY = 60

_Result = TypeVar("_Result")


class ClusterMetrics:
    def __init__(self, directory: Directory, dispatcher: Dispatcher) -> None:
        models = {name: routing.counters for name, routing in dispatcher.routings.items()}
        self.counters = defaultdict(Counters, models)  # "" has the requests that named no model
        self.totals = Totals({}, time.time(), 1, False)  # as of the last `refresh`
        self._store, self._dispatcher = CounterStore(directory), dispatcher
        self._thread = ThreadPoolExecutor(1, "baton-counts")  # one, to keep snapshots in order
        self._is_unreachable = False

    def count(self, record: Record) -> None:
        """Counts a finished request. Its timeline has already counted output tokens and TTFT."""
        counters, outcome = self.counters[record.model], record.outcome
        counters.counts["requests", outcome] += 1
        if problem := record.problem:
            counters.counts["errors", problem.code] += 1
        if not (record.state and (usage := record.usage)):
            return
        counters.counts["tokens", "input"] += usage.prompt_tokens
        counters.counts["tokens", "cached_input"] += usage.cached_tokens
        first = next((a for a in record.attempts if a.end_reason != "refused"), record.attempts[0])
        for tier, tokens in first.cached_by_tier(usage.cached_tokens).items():
            counters.counts["cached", tier] += tokens
        if outcome == "completed" and not record.state.is_background:
            counters.histograms["duration"].add(record.ended - record.arrived)
            if (mean := record.state.timeline.time_per_token) is not None:
                counters.histograms["time_per_token"].add(mean)

    async def run(self) -> None:
        for number in count():
            # Summing also archives the counts of routers that are gone, even if nobody scrapes.
            await self._call(self._store.publish if number % _SUM_EVERY else self._store.totals)
            await asyncio.sleep(_PUBLISH_SECONDS)

    async def refresh(self) -> bool:
        """Returns False, and leaves `totals` unchanged, if the directory cannot be reached."""
        if self._is_unreachable:  # `run` finds out when it is back, so no caller need wait
            return False
        totals = await self._call(self._store.totals)
        self.totals = totals or self.totals
        return totals is not None

    async def leave(self) -> None:
        await self._call(partial(self._store.publish, is_leaving=True))

    def _own(self) -> Counts:
        events: Counts = {("", "events", name): n for name, n in self._dispatcher.counts.items()}
        snapshots = (own.snapshot(name) for name, own in self.counters.items())
        return add_up([events, self._in_flight(), *snapshots])

    def _in_flight(self) -> Counts:
        """The router counts these itself, since a request may be between workers."""
        found = Counter(
            (s.routing.model, IN_FLIGHT, "placed" if s.attempt.is_running else "unplaced")
            for s in self._dispatcher.requests.values()
            if not (s.is_background or s.log.ended)
        )
        return dict(found)

    async def _call(self, job: Callable[[Counts, float], _Result]) -> _Result | None:
        own = self._own()
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                done = self._thread.submit(lambda: job(own, time.time()))
                result = await asyncio.wrap_future(done)
        except Exception as error:  # the head may be restarting
            if not self._is_unreachable:
                logger.warning("The cluster's totals cannot be reached: %r", error)
            self._is_unreachable = True
            return None
        self._is_unreachable = False
        return result
