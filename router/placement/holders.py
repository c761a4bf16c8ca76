"""Chooses where a worker gets a prompt's cached prefix: from its own cache, or from which peer."""

from baton.blocks import BLOCK_TOKENS
from router.placement.candidates import Candidate
from router.placement.plans import PlacementRequest, PrefixSource


class Holders:
    """The best holders hardly depend on the reader, so they are found once for each request."""

    def __init__(self, workers: list[Candidate], request: PlacementRequest, fetches: bool) -> None:
        self._stored = self._promised = None
        self.blocks = 0  # of the longest prefix that any worker has now
        if fetches and not request.pin.prefill:
            self._stored = max(map(_stored, workers), key=_rank)
            self.blocks = self._stored.blocks
            computing = (w.prefix() for w in workers if w.blocks > max(w.stored[0], self.blocks))
            self._promised = max(computing, key=_rank, default=None)
        # A prompt that is mostly cached is probably a session's turn, even if it has no name.
        self._is_history = bool(request.home) or 2 * self.blocks * BLOCK_TOKENS > request.tokens

    def source(self, worker: Candidate) -> PrefixSource:
        """A session's history is always pulled, and any other prefix if that costs less.

        One slow read on a busy machine could otherwise stop the reads that would correct its rate.
        """
        best = worker.prefix()
        for holder in self._stored, self._promised:
            if not holder or holder.blocks <= best.blocks:
                continue
            rates, missing = worker.rates, worker.moved_blocks(holder.blocks, worker.blocks)
            pull = rates.seconds_per_read + missing * rates.seconds_per_peer_block
            seconds = max(holder.seconds, worker.seconds) + pull
            # Waiting delays only this request. Computing delays the worker's others, and the next.
            cost = pull + (seconds - best.seconds) / (2 + worker.load.running)
            is_quicker = cost < worker.compute_seconds(best.blocks, holder.blocks)
            if is_quicker or (self._is_history and holder is self._stored):
                best = PrefixSource(worker.view, holder.blocks, seconds, False, holder)
        return best


def _stored(worker: Candidate) -> PrefixSource:
    """A holder with no room to load from its tiers can offer only the blocks in its pool."""
    blocks, seconds = worker.stored
    if worker.loaded > max(worker.free_blocks, 0):
        return PrefixSource(worker.view, worker.ready)
    return PrefixSource(worker.view, blocks, seconds, blocks == worker.ready)


def _rank(holder: PrefixSource) -> tuple[int, float, int]:
    return holder.blocks, -holder.seconds, -holder.worker.load.leases
