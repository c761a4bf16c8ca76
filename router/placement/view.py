"""What a router knows of one worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from baton.messages import KVEvents, Load, WorkerInfo


@dataclass(eq=False)
class WorkerView:
    info: WorkerInfo
    load: Load = field(default_factory=Load)
    hashes: set[bytes] = field(default_factory=set)
    # Prompt tokens of requests that were sent and are not yet in `load`, so a burst spreads out.
    unanswered: dict[str, int] = field(default_factory=dict)
    _event_number: int | None = None

    @property
    def id(self) -> str:
        return self.info.peer.id

    @property
    def requests(self) -> int:
        return self.load.running + self.load.waiting + len(self.unanswered)

    @property
    def queued_tokens(self) -> int:
        return self.load.queued_tokens + sum(self.unanswered.values())

    def follow(self, events: KVEvents) -> bool:
        """Applies cache events. False if some were missed, and a new snapshot is needed."""
        if events.snapshot:
            self.hashes.clear()
        elif self._event_number is None:
            return True  # a snapshot is on its way
        elif events.number != self._event_number + 1:
            self.hashes.clear()
            self._event_number = None
            return False
        self._event_number = events.number
        self.hashes.difference_update(events.evicted)
        self.hashes.update(events.stored)
        return True

    def matching_blocks(self, hashes: Sequence[bytes]) -> int:
        return len(list(takewhile(self.hashes.__contains__, hashes)))
