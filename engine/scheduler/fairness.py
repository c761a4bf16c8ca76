"""Fair queueing between the tenants that compete for one worker. Pure."""

from collections import Counter
from collections.abc import Iterable
from itertools import count
from typing import TypeVar

from baton.messages import Tenant
from engine.scheduler.sequence import BaseSequence, Sequence, State

S = TypeVar("S", bound=BaseSequence)


class FairQueue:
    """Orders interactive before background requests, then round-robin between tenants.

    Ties go to the tenant that has waited longest. A tenant's own sequences keep their order.
    """

    def __init__(self) -> None:
        self.clock = count()
        self._present: Counter[Tenant] = Counter()
        self._last_served: dict[Tenant, int] = {}

    @property
    def tenants(self) -> Iterable[Tenant]:
        return self._present

    def join(self, sequence: BaseSequence) -> None:
        self._present[sequence.tenant] += 1

    def mark_served(self, sequence: BaseSequence) -> None:
        self._last_served[sequence.tenant] = next(self.clock)

    def leave(self, sequence: BaseSequence) -> None:
        self.mark_served(sequence)
        self._present[sequence.tenant] -= 1
        if not self._present[sequence.tenant]:
            del self._present[sequence.tenant], self._last_served[sequence.tenant]

    def order(self, sequences: list[S], admitted: Iterable[S] = ()) -> list[S]:
        """`sequences` come in order. Each of `admitted` moves its tenant back by one round."""
        if len(self._present) == 1 or not sequences:
            return list(sequences)
        rounds = Counter(sequence.tenant for sequence in admitted)

        def priority(sequence: S) -> tuple[bool, int, int]:
            rounds[tenant := sequence.tenant] += 1
            since = max(sequence.arrival, self._last_served.get(tenant, 0))
            return sequence.is_background, rounds[tenant], since

        return sorted(sequences, key=priority)


def beyond_share(tenant: Tenant, admitted: list[BaseSequence]) -> BaseSequence | None:
    """The newest sequence of the tenant that has most, if that leaves it no fewer than `tenant`."""
    counts = Counter(sequence.tenant for sequence in admitted)
    ((largest, most),) = counts.most_common(1)
    if most < counts[tenant] + 2:
        return None
    running = (s for s in reversed(admitted) if s.tenant == largest and s.state is State.RUNNING)
    return next(running, None)


def fills_half(sequence: BaseSequence, admitted: list[BaseSequence], max_running: int) -> bool:
    """One request's choices get at most half of the batch, so that others can still run."""
    siblings = sum(other.submit is sequence.submit for other in admitted)
    return siblings >= max(1, max_running // 2)


def exceeds_fair_share(tenant: Tenant, num_new: int, present: list[Sequence], limit: int) -> bool:
    """Whether to refuse new sequences. One tenant may fill the queue, but not keep others out.

    Accepted sequences are never dropped, so the other tenants' shares lie beyond the limit.
    """
    if not present or len(present) + num_new <= limit:
        return False
    counts = Counter(sequence.tenant for sequence in present)
    counts[tenant] += num_new
    return counts[tenant] > limit // len(counts) or counts.total() > 2 * limit
