"""Whose turn it is, when accounts compete for one worker. Pure."""

from collections import Counter
from collections.abc import Iterable
from itertools import count

from engine.scheduler.sequence import Sequence, Tenant


class FairQueue:
    """People come before background work. Then the account that has least goes first, and among
    equals the one that has waited longest. An account's own sequences stay in order of arrival."""

    def __init__(self) -> None:
        self.clock = count()
        self._present: Counter[Tenant] = Counter()
        self._served: dict[Tenant, int] = {}

    def join(self, sequence: Sequence) -> None:
        self._present[sequence.tenant] += 1

    def serve(self, sequence: Sequence) -> None:
        self._served[sequence.tenant] = next(self.clock)

    def leave(self, sequence: Sequence) -> None:
        self.serve(sequence)
        self._present[sequence.tenant] -= 1
        if not self._present[sequence.tenant]:
            del self._present[sequence.tenant], self._served[sequence.tenant]

    def order(self, sequences: list[Sequence], seated: Iterable[Sequence] = ()) -> list[Sequence]:
        """Takes them oldest first. `seated` are those that have had their turn already."""
        if len(self._present) == 1 or not sequences:
            return list(sequences)
        places = Counter(sequence.tenant for sequence in seated)

        def turn(sequence: Sequence) -> tuple[bool, int, int]:
            places[tenant := sequence.tenant] += 1
            since = max(sequence.arrival, self._served.get(tenant, 0))
            return sequence.is_background, places[tenant], since

        return sorted(sequences, key=turn)


def is_over_its_share(newcomer: Tenant, more: int, held: list[Sequence], limit: int) -> bool:
    """Whether to refuse `more` sequences. One account may fill the queue, but not keep others out.

    None that was accepted can be turned away, so the others' shares lie beyond the limit.
    """
    if not held or len(held) + more <= limit:
        return False
    counts = Counter(sequence.tenant for sequence in held)
    counts[newcomer] += more
    return counts[newcomer] > limit // len(counts) or counts.total() > 2 * limit
