"""Sums counters over all routers, past and present, so that the cluster's totals never fall.

Each router process writes its counts under its own key in the directory. The keys of routers that
are gone are added to an **archive**, and deleted later. The directory has no transactions, so each
version of the archive has its own key, which only one router can create.
"""

import math
import uuid
from itertools import islice
from typing import NamedTuple

from baton.directory import Counts, Directory, Snapshot
from router.dispatch.counters import add_up, is_shared, without_gauges

# After this much silence a router's gauges are dropped, and its counts are taken to be final.
LIVE_SECONDS, GONE_SECONDS = 10, 600
_NEW_KEY_SECONDS = 60  # far below `GONE_SECONDS`, to allow for slow writes and clock skew
# Seconds are rounded down to a multiple of this, which makes their sum exact in any order.
# Otherwise two routers' totals could differ in the last bit, and look like a counter reset.
_RESOLUTION = 2**-20
_NOTHING = Snapshot(math.inf, 0, {})
_ARCHIVE = "archive-"
_REMEMBERED = 256  # deleted keys, since a frozen router's last write may bring one back


class Totals(NamedTuple):
    counts: Counts
    since: float  # when the cluster's first router began to count
    routers: int  # that are alive
    is_leader: bool  # whether this router is the oldest of those


class CounterStore:
    """One router's access to the counts. Its calls block, and must not overlap."""

    def __init__(self, directory: Directory) -> None:
        self._directory, self._key = directory, uuid.uuid4().hex
        self._last: Snapshot | None = None  # as last published
        self._earlier: Counts = {}  # what it published under its earlier keys
        self._unconfirmed: dict[float, Snapshot] = {}  # by `at`; a failed write may have landed
        self._inherited: Counts | None = None  # the shared counts from before it began to count

    def publish(self, own: Counts, now: float, is_leaving: bool = False) -> None:
        last = self._last = self._last or Snapshot(now, now, {})
        if now - last.at > _NEW_KEY_SECONDS:  # the old key may be archived at any moment
            stored = without_gauges(self._stored(last).counts)
            summed = {key: n for key, n in stored.items() if not is_shared(key)}
            self._earlier = add_up([self._earlier, summed])
            self._key, self._last = uuid.uuid4().hex, Snapshot(last.since, now, {})
        counts = {key: _rounded(n) - self._earlier.get(key, 0) for key, n in own.items()}
        counts |= {key: n + own.get(key, 0) for key, n in (self._inherited or {}).items()}
        snapshot = Snapshot(last.since, 0 if is_leaving else now, counts)
        self._unconfirmed[snapshot.at] = snapshot
        self._directory.post(self._key, snapshot)
        self._last, self._unconfirmed = snapshot, {}

    def _stored(self, last: Snapshot) -> Snapshot:
        """What the totals have from the current key, even if that has been archived."""
        if stored := self._directory.snapshot(self._key):
            return stored
        keys = (key for key in self._directory.snapshot_keys() if key.startswith(_ARCHIVE))
        for archive in map(self._directory.snapshot, keys):
            if archive and self._key in archive.absorbed:
                return self._unconfirmed.get(archive.absorbed[self._key], last)
        return last

    def totals(self, own: Counts, now: float) -> Totals:
        """Publishes first, so that any router that sums later finds at least as much."""
        self.publish(own, now)
        keys = set(self._directory.snapshot_keys())
        versions = (int(key.removeprefix(_ARCHIVE)) for key in keys if key.startswith(_ARCHIVE))
        version = max(versions, default=0)
        keys.discard(newest := f"{_ARCHIVE}{version}")
        if not (archive := self._directory.snapshot(newest) if version else _NOTHING):
            return self.totals(own, now)
        stale = {key for key in keys if key.startswith(_ARCHIVE) or key in archive.absorbed}
        found = {key: each for key in keys - stale if (each := self._directory.snapshot(key))}
        if len(found) < len(keys - stale):  # another router has archived it meanwhile
            return self.totals(own, now)
        if now - archive.at > LIVE_SECONDS:  # by now every listing of the keys has the archive
            for key in stale:
                self._directory.delete_snapshot(key)
            self._archive(archive, version + 1, found, now)
        total = _sum([archive, *found.values()], now)
        if self._inherited is None:
            shared = filter(is_shared, total.counts)
            self._inherited = {key: total.counts[key] - own.get(key, 0) for key in shared}
        live = [(each.since, key) for key, each in found.items() if now - each.at < LIVE_SECONDS]
        return Totals(
            total.counts, total.since, len(live), bool(live) and min(live)[1] == self._key
        )

    def _archive(
        self, last: Snapshot, version: int, found: dict[str, Snapshot], now: float
    ) -> None:
        if gone := {key: each for key, each in found.items() if now - each.at > GONE_SECONDS}:
            total = _sum([last, *gone.values()], now)
            absorbed = {key: each.at for key, each in gone.items()}
            absorbed.update(islice(last.absorbed.items(), _REMEMBERED))
            archive = Snapshot(total.since, now, total.counts, absorbed)
            self._directory.post(f"{_ARCHIVE}{version}", archive, may_replace=False)


def _rounded(count: float) -> float:
    return count if isinstance(count, int) else count - count % _RESOLUTION


def _sum(snapshots: list[Snapshot], now: float) -> Snapshot:
    parts = (s.counts if now - s.at < LIVE_SECONDS else without_gauges(s.counts) for s in snapshots)
    return Snapshot(min(each.since for each in snapshots), 0, add_up(parts))
