"""Tells each router what happened: its own requests' notices, cache changes and load."""

from collections import defaultdict

from baton.link import Link
from baton.messages import Frame, KVEvents, Load, Notice
from engine.pool import BlockPool


class Reporter:
    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._loads: dict[Link, Load | None] = {}  # what each router was last told
        self._event_number = 0
        self.owners: dict[str, Link] = {}

    def snapshot(self, router: Link, load: Load) -> None:
        """Call it right after `report`, so that no change is told twice."""
        self._loads[router] = load
        events = KVEvents(self._event_number, self._pool.hashes(), snapshot=True)
        router.send(Frame([], events, load))

    def remove(self, router: Link) -> list[str]:
        """Returns the requests that the router leaves behind."""
        self._loads.pop(router, None)
        return [request for request, owner in self.owners.items() if owner is router]

    def report(self, notices: list[Notice], load: Load) -> None:
        """Sends at most one frame to each router."""
        stored, evicted = self._pool.take_changes()
        events = None
        if stored or evicted:
            self._event_number += 1
            events = KVEvents(self._event_number, stored, evicted)
        addressed: defaultdict[Link | None, list] = defaultdict(list)
        for notice in notices:
            addressed[self.owners.get(notice.request)].append(notice)
        for router, last_load in self._loads.items():
            if events or router in addressed or load != last_load:
                self._loads[router] = load
                router.send(Frame(addressed[router], events, load))
