"""Keeps every router's counts in the directory, so that their sum never falls.

Each router writes to a seat of its own. A new one takes over the seat of one that has left or long
been silent, and counts on from there. So nothing is lost, and seats are as few as routers.
"""

from typing import NamedTuple

from baton.directory import Counts, Directory, Seat, Snapshot
from router.dispatch.counters import add_up, only_counters

LIVE_SECONDS, VACANT_SECONDS = 10, 60  # of silence


class Totals(NamedTuple):
    counts: Counts
    since: float  # when the cluster's first router began to count
    routers: int
    is_first: bool  # whether this router has the first seat of those that live


class Seats:
    """One router's part. Its calls block, and must be made one after another."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._allocate: Seat | None = None
        self._since = 0.0
        self._carried: Counts = {}  # what its seat has beyond its own counts
        self._published: Counts = {}

    def publish(self, own: Counts, now: float, is_leaving: bool = False) -> None:
        # If it was frozen for long it may have an heir, who has all that it had published.
        while self._allocate is None or self._allocate not in self._latest():
            self._take_seat(now)
        counts = add_up([self._carried, own])
        self._directory.post(
            self._allocate, Snapshot(self._since, 0 if is_leaving else now, counts)
        )
        self._published = only_counters(own)

    def totals(self, own: Counts, now: float) -> Totals:
        """Publishes first: any router that adds up later then finds at least as much."""
        self.publish(own, now)
        found = self._read()
        live = [seat for seat, each in found.items() if now - each.at < LIVE_SECONDS]
        counts = add_up(
            each.counts if seat in live else only_counters(each.counts)
            for seat, each in found.items()
        )
        since = min(each.since for each in found.values())
        return Totals(counts, since, len(live), live[:1] == [self._allocate])

    def _latest(self) -> list[Seat]:
        newest = {seat.number: seat for seat in sorted(self._directory.seats())}
        return list(newest.values())

    def _read(self) -> dict[Seat, Snapshot]:
        while True:
            found = {seat: self._directory.snapshot(seat) for seat in self._latest()}
            if all(found.values()):  # or else one has just changed hands
                return {seat: each for seat, each in found.items() if each}

    def _take_seat(self, now: float) -> None:
        """Another router may be quicker, and then nothing changes."""
        found = self._read()
        if old := next((s for s, each in found.items() if now - each.at > VACANT_SECONDS), None):
            seat, since, counts = (
                Seat(old.number, old.turn + 1),
                found[old].since,
                only_counters(found[old].counts),
            )
        else:
            seat, since, counts = Seat(len(found), 0), now, {}
        if not self._directory.post(seat, Snapshot(since, now, counts), if_new=True):
            return
        self._allocate, self._since = seat, since
        self._carried = add_up([counts, {key: -n for key, n in self._published.items()}])
        for other in self._directory.seats():
            if other.number == seat.number and other.turn < seat.turn:
                self._directory.vacate(other)
