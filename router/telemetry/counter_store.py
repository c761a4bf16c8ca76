"""Sums counters over all routers, past and present, so that the cluster's totals never fall.

Each router process writes its counts under its own key in the directory, and no key is deleted.
A reader caches the counts of routers that are gone, so it fetches only the keys of live ones.
"""

import math
import uuid
from typing import NamedTuple

from baton.directory import Counts, Directory, Snapshot, SnapshotKey
from router.dispatch.counters import add_up, without_gauges

# After this much silence a router's gauges are dropped, and its counts are taken to be final.
LIVE_SECONDS, GONE_SECONDS = 10, 600
_NEW_EPOCH_SECONDS = 60  # far below `GONE_SECONDS`, to allow for slow writes and clock skew
# Seconds are rounded down to a multiple of this, which makes their sum exact in any order.
# Otherwise two routers' totals could differ in the last bit, and look like a counter reset.
_RESOLUTION = 2**-20
_NOTHING = Snapshot(math.inf, 0, {})


class Totals(NamedTuple):
    counts: Counts
    since: float  # when the cluster's first router began to count
    routers: int  # that are alive
    is_leader: bool  # whether this router is the oldest of those


class CounterStore:
    """One router's access to the counts. Its calls block, and must not overlap."""

    def __init__(self, directory: Directory) -> None:
        self._directory, self._key = directory, SnapshotKey(uuid.uuid4().hex, 0)
        self._last = Snapshot(0, 0, {})  # as last published
        self._gone_keys: set[SnapshotKey] = set()
        self._gone = _NOTHING  # the sum of those keys' snapshots

    def publish(self, own: Counts, now: float, is_leaving: bool = False) -> None:
        if now - self._last.at > _NEW_EPOCH_SECONDS:  # readers may have cached the old key
            self._key = self._key._replace(epoch=self._key.epoch + 1)
        counts = {key: n if isinstance(n, int) else n - n % _RESOLUTION for key, n in own.items()}
        snapshot = Snapshot(self._last.since or now, 0 if is_leaving else now, counts)
        self._directory.post(self._key, snapshot)
        self._last = snapshot

    def totals(self, own: Counts, now: float) -> Totals:
        """Publishes first, so that any router that sums later finds at least as much."""
        self.publish(own, now)
        latest = {key.router: key for key in sorted(self._directory.snapshot_keys())}
        keys = set(latest.values())
        if not self._gone_keys <= keys:  # a router that seemed gone is back, with a new epoch
            self._gone_keys, self._gone = set(), _NOTHING
        found = {key: s for key in keys - self._gone_keys if (s := self._directory.snapshot(key))}
        total = _sum([self._gone, *found.values()], now)
        if gone := {key: each for key, each in found.items() if now - each.at > GONE_SECONDS}:
            self._gone_keys.update(gone)
            self._gone = _sum([self._gone, *gone.values()], now)
        live = [(each.since, key) for key, each in found.items() if now - each.at < LIVE_SECONDS]
        return Totals(total.counts, total.since, len(live), min(live)[1] == self._key)


def _sum(snapshots: list[Snapshot], now: float) -> Snapshot:
    parts = (s.counts if now - s.at < LIVE_SECONDS else without_gauges(s.counts) for s in snapshots)
    return Snapshot(min(each.since for each in snapshots), 0, add_up(parts))
