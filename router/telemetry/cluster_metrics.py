"""A router's own counts, and its way to those of the whole cluster."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from baton.directory import Counts, Directory
from router.dispatch.counters import UNDER_WAY, Counters, add_up
from router.dispatch.dispatcher import Dispatcher
from router.telemetry.counter_store import Seats, Totals
from router.telemetry.record import Record

logger = logging.getLogger(__name__)

_PUBLISH_SECONDS, _PATIENCE = 1, 3

_Result = TypeVar("_Result")


class ClusterMetrics:
    def __init__(self, directory: Directory, dispatcher: Dispatcher) -> None:
        self.tallies: defaultdict[str, Counters] = defaultdict(Counters)  # by model; "" for none
        self.totals = Totals({}, time.time(), 1, False)  # as of the last `refresh`
        self._seats, self._dispatcher = Seats(directory), dispatcher
        self._thread = ThreadPoolExecutor(1, "baton-census")  # one, to keep snapshots in order
        self._is_cut_off = False

    def count(self, record: Record) -> None:
        """All but what its timeline has counted already."""
        tally, outcome = self.tallies[record.model], record.outcome
        tally.counts["requests", outcome] += 1
        if problem := record.problem:
            tally.counts["errors", problem.code] += 1
        if not (record.ticket and (usage := record.usage)):
            return
        tally.counts["tokens", "input"] += usage.prompt_tokens
        tally.counts["tokens", "cached_input"] += usage.cached_tokens
        first = next((leg for leg in record.legs if leg.departure != "refused"), record.legs[0])
        for tier, tokens in first.cached_by_tier(usage.cached_tokens).items():
            tally.counts["cached", tier] += tokens
        if outcome == "completed" and not record.ticket.is_background:
            tally.histograms["duration"].add(record.ended - record.arrived)
            if (pace := record.ticket.timeline.time_per_token) is not None:
                tally.histograms["time_per_token"].add(pace)

    async def run(self) -> None:
        while True:
            await self._call(self._seats.publish)
            await asyncio.sleep(_PUBLISH_SECONDS)

    async def refresh(self) -> bool:
        """False if the directory cannot be reached, and `totals` are as they were."""
        totals = await self._call(self._seats.totals)
        self.totals = totals or self.totals
        return totals is not None

    async def leave(self) -> None:
        await self._call(partial(self._seats.publish, is_leaving=True))

    def _own(self) -> Counts:
        events: Counts = {("", "events", name): n for name, n in self._dispatcher.counts.items()}
        tallies = (tally.snapshot(name) for name, tally in self.tallies.items())
        return add_up([events, self._under_way(), *tallies])

    def _under_way(self) -> Counts:
        """The router counts them, since a request that has lost its worker is on none."""
        found = Counter(
            (ticket.rules.model, UNDER_WAY, "placed" if ticket.lifecycle.is_placed else "unplaced")
            for ticket in self._dispatcher.tickets.values()
            if not (ticket.is_background or ticket.lifecycle.ended)
        )
        return dict(found)

    async def _call(self, job: Callable[[Counts, float], _Result]) -> _Result | None:
        own = self._own()
        try:
            async with asyncio.timeout(_PATIENCE):
                done = self._thread.submit(lambda: job(own, time.time()))
                result = await asyncio.wrap_future(done)
        except Exception as error:  # the head may be restarting
            if not self._is_cut_off:
                logger.warning("The cluster's totals cannot be reached: %r", error)
            self._is_cut_off = True
            return None
        self._is_cut_off = False
        return result
