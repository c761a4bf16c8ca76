"""Whose turn it is, when accounts compete for one worker. Pure."""

from collections import Counter
from collections.abc import Iterable
from itertools import count

from engine.sequence import Party, Sequence


class Turns:
    """People come before background work. Then the account that has least goes first, and among
    equals the one that has waited longest. An account's own sequences stay in order of arrival."""

    def __init__(self) -> None:
        self.clock = count()
        self._present: Counter[Party] = Counter()
        self._served: dict[Party, int] = {}

    def join(self, sequence: Sequence) -> None:
        self._present[sequence.party] += 1

    def serve(self, sequence: Sequence) -> None:
        self._served[sequence.party] = next(self.clock)

    def leave(self, sequence: Sequence) -> None:
        self.serve(sequence)
        self._present[sequence.party] -= 1
        if not self._present[sequence.party]:
            del self._present[sequence.party], self._served[sequence.party]

    def order(self, sequences: list[Sequence], seated: Iterable[Sequence] = ()) -> list[Sequence]:
        """Takes them oldest first. `seated` are those that have had their turn already."""
        if len(self._present) == 1 or not sequences:
            return list(sequences)
        places = Counter(sequence.party for sequence in seated)

        def turn(sequence: Sequence) -> tuple[bool, int, int]:
            places[party := sequence.party] += 1
            since = max(sequence.arrival, self._served.get(party, 0))
            return sequence.is_background, places[party], since

        return sorted(sequences, key=turn)


def is_over_its_share(newcomer: Party, more: int, held: list[Sequence], limit: int) -> bool:
    """Whether to refuse `more` sequences. One account may fill the queue, but not keep others out.

    None that was accepted can be turned away, so the others' shares lie beyond the limit.
    """
    if not held or len(held) + more <= limit:
        return False
    counts = Counter(sequence.party for sequence in held)
    counts[newcomer] += more
    return counts[newcomer] > limit // len(counts) or counts.total() > 2 * limit
