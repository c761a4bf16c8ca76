"""What a router knows of one worker: its load, and an index of the blocks that it holds."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.hashing import CHECKPOINT_BLOCKS, checkpoints
from baton.messages import KVEvents, Load, Submit, WorkerInfo
from baton.rates import Tier, pairs
from baton.specs import BLOCK_TOKENS, blocks_for


class Chain:
    """A prompt's hashes, ready to be looked up.

    A worker evicts no block before its children. So what it holds of a chain is a prefix, and a
    dozen look-ups find the end of that, however long the prompt and however large the index.
    """

    def __init__(self, hashes: list[bytes], blocks: int) -> None:
        self._backwards = hashes[blocks - 1 :: -1] if blocks else []
        self._checkpoints = self._backwards[blocks % CHECKPOINT_BLOCKS :: CHECKPOINT_BLOCKS]

    def held(self, hashes: Container[bytes], least: int = 0) -> int:
        """How many leading blocks are among `hashes`, or `least` if that is more."""
        return _leading(self._backwards, hashes, least)

    def promised(self, hashes: Container[bytes], held: int) -> int:
        count = _leading(self._checkpoints, hashes, held // CHECKPOINT_BLOCKS)
        return max(held, count * CHECKPOINT_BLOCKS)


def _leading(backwards: list[bytes], hashes: Container[bytes], least: int) -> int:
    end = len(backwards) - least
    if end <= 0 or backwards[end - 1] not in hashes:
        return least
    return len(backwards) - bisect_left(backwards, True, 0, end, key=hashes.__contains__)


class Work(NamedTuple):
    """What a worker has to do, in the terms of its `Load`."""

    requests: int = 0
    queued_prompts: int = 0
    queued_tokens: int = 0
    queued_pairs: int = 0
    streams: int = 0
    context_tokens: int = 0
    blocks: int = 0


@dataclass(eq=False)
class WorkerView:
    info: WorkerInfo
    load: Load = field(default_factory=Load)
    held: dict[Tier, set[bytes]] = field(default_factory=lambda: {"device": set()})
    promised: Counter[bytes] = field(default_factory=Counter)
    measured_at: float = -float("inf")  # when it last ran a prompt
    # Requests that were sent and are not yet in `load`, so that a burst sees itself.
    unanswered: dict[str, tuple[Work, list[bytes]]] = field(default_factory=dict)
    _promises: dict[str, list[bytes]] = field(default_factory=dict)
    _event_number: int | None = None

    @property
    def id(self) -> str:
        return self.info.peer.id

    @property
    def work(self) -> Work:
        load = self.load
        reported = Work(
            load.running + load.waiting,
            load.queued_prompts,
            load.queued_tokens,
            load.queued_pairs,
            load.streams,
            load.context_tokens,
            load.blocks_in_use,
        )
        if not self.unanswered:
            return reported
        sent = (work for work, _ in self.unanswered.values())
        return Work(*map(sum, zip(reported, *sent, strict=True)))

    def sent(self, submit: Submit) -> None:
        start, end = submit.found_blocks * BLOCK_TOKENS, len(submit.tokens)
        streams = submit.choices if submit.max_tokens else 0
        held = Chain(submit.hashes, len(submit.hashes)).held(self.held["device"])
        blocks, promise = blocks_for(end) - held, checkpoints(submit.hashes, held)
        queued = end - start > BLOCK_TOKENS, end - start, pairs(start, end)
        work = Work(submit.choices, *queued, streams, streams * end, blocks)
        self.unanswered[submit.request] = work, promise
        self.promised.update(promise)

    def answered(self, request: str) -> None:
        if sent := self.unanswered.pop(request, None):
            self._withdraw(sent[1])

    def report(self, load: Load, now: float) -> None:
        if load.prompt_steps != self.load.prompt_steps:
            self.measured_at = now
        self.load = load

    def follow(self, events: KVEvents) -> bool:
        """Applies cache events. False if some were missed, and a new snapshot is needed."""
        if events.snapshot:
            self._clear()
        elif self._event_number is None:
            return True  # a snapshot is on its way
        elif events.number != self._event_number + 1:
            self._clear()
            self._event_number = None
            return False
        self._event_number = events.number
        for tier, changes in events.tiers.items():
            held = self.held.setdefault(tier, set())
            held.difference_update(changes.evicted)
            held.update(changes.stored)
        for request, hashes in events.promised.items():
            self._promises[request] = hashes
            self.promised.update(hashes)
        for request in events.settled:
            self._withdraw(self._promises.pop(request, []))
        return True

    def _clear(self) -> None:
        self.held = {"device": set()}
        while self._promises:
            self._withdraw(self._promises.popitem()[1])

    def _withdraw(self, hashes: list[bytes]) -> None:
        promised = self.promised
        for block_hash in hashes:
            if count := promised.pop(block_hash) - 1:
                promised[block_hash] = count
