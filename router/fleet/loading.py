"""Tracks the replicas that are still loading, or have failed to load."""

from baton.directory import Listing

# A replica that fails, or is killed while it loads, never withdraws its own listing.
_FAILED_SECONDS, _STALLED_SECONDS = 600, 3600


class Loading:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[Listing, float]] = {}  # with the time of its last change

    @property
    def listings(self) -> list[Listing]:
        return [self._seen[name][0] for name in sorted(self._seen)]

    def update(self, listings: list[Listing], now: float) -> list[str]:
        """Returns the stale listings to withdraw. A live replica publishes its listing again."""
        before, self._seen, stale = self._seen, {}, []
        for listing in (each for each in listings if not each.info):
            last, since = before.get(listing.id, (listing, now))
            since = since if last == listing else now
            if now - since > (_FAILED_SECONDS if listing.error else _STALLED_SECONDS):
                stale.append(listing.id)
            else:
                self._seen[listing.id] = listing, since
        return stale
