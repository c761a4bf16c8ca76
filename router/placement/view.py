"""What a router knows of one worker: its load, and the hashes of its cached blocks.

A block is promised if the worker is about to compute it. Placement treats it as a future cache
hit, so a burst of requests computes a shared prefix only once.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS, blocks_for
from baton.deadlines import QueuedPrompt
from baton.hashing import last_checkpoint, promised_hashes
from baton.messages import KVEvents, Load, Prefetch, Submit, WorkerInfo
from baton.rates import Tier, pairs
from baton.specs import Role
from router.placement.prefix import PrefixMatcher

FULL_POOL = 0.9  # the rest is for running decodes to grow into


def in_role(group: str, role: Role) -> str:
    """In a set of group names, stands for those workers of an auto group that have `role` now."""
    return f"{group}:{role}"


_SUMMED = (
    *("running", "waiting", "decodes", "context_tokens", "blocks_in_use"),
    *("queued_prompts", "queued_tokens", "queued_pairs", "pending", "pending_tokens"),
)


class _Sent(NamedTuple):
    load: Load
    promise: list[bytes]
    is_background: bool
    prompt: QueuedPrompt | None


@dataclass(eq=False)
class WorkerView:
    info: WorkerInfo
    load: Load = field(default_factory=Load)
    cached: dict[Tier, set[bytes]] = field(default_factory=lambda: {"device": set()})
    checkpoints: dict[Tier, set[bytes]] = field(default_factory=lambda: {"device": set()})
    promised: Counter[bytes] = field(default_factory=Counter)
    measured_at: float = -float("inf")  # when it last ran a prompt
    reported_at: float = 0.0  # when `load` came
    silence: float = 0.0  # the seconds since its last frame
    # Requests that were sent and are not yet in `load`, so that a burst is spread over workers.
    unanswered: dict[str, _Sent] = field(default_factory=dict)
    _promises: dict[str, list[bytes]] = field(default_factory=dict)
    _event_number: int | None = None

    @property
    def id(self) -> str:
        return self.info.peer.id

    @property
    def role(self) -> Role:
        """What it is used for now."""
        return self.load.role if self.info.role == "auto" else self.info.role

    def is_in(self, groups: Container[str], role: Role | None = None) -> bool:
        """Whether `groups` includes it in `role`, which by default is its role now."""
        return self.info.group in groups or in_role(self.info.group, role or self.role) in groups

    def usable(self, hashes: list[bytes], blocks: int, *, with_tiers: bool = False) -> int:
        """Cuts a prefix of `blocks` blocks at its last checkpoint, if the model needs one."""
        if not self.info.state_bytes:
            return blocks
        held = self.checkpoints.values() if with_tiers else [self.checkpoints["device"]]
        return last_checkpoint(hashes, blocks, *held)

    def expected(self, *, with_background: bool = False) -> Load:
        """Returns the worker's load once it has received all that this router has sent."""
        load = self.load
        if not (self.unanswered or load.background):
            return load
        parts = [replace(load, blocks_in_use=load.non_preemptible_blocks)]
        parts += [s.load for s in self.unanswered.values() if s.is_background <= with_background]
        parts += [load.background] if load.background and with_background else []
        sums = {name: sum(getattr(part, name) for part in parts) for name in _SUMMED}
        return replace(load, background=None, **sums)

    def prompts(self) -> list[QueuedPrompt]:
        """Returns the prompts that are on time, and those that the worker has yet to judge."""
        listed = self.load.queue.on_time if self.load.queue else []
        if not self.unanswered:
            return listed
        return listed + [sent.prompt for sent in self.unanswered.values() if sent.prompt]

    def has_room(self, tokens: int, choices: int) -> bool:
        """Whether the worker could start such a request now, and still let its decodes grow."""
        info, load = self.info, self.expected()
        blocks = load.blocks_in_use + blocks_for(tokens)
        has_slots = load.running + load.waiting + choices <= info.max_running
        return not load.running or (has_slots and blocks <= FULL_POOL * info.blocks_total)

    def sent(self, submit: Submit | Prefetch) -> None:
        if isinstance(submit, Prefetch):
            return
        start, end = submit.found_blocks * BLOCK_TOKENS, len(submit.tokens)
        decodes = submit.choices if submit.max_tokens else 0
        cached = PrefixMatcher(submit.hashes, len(submit.hashes)).match(self.cached["device"])
        load = Load(
            running=submit.choices,
            queued_prompts=end - start > BLOCK_TOKENS,
            queued_tokens=end - start,
            queued_pairs=pairs(start, end),
            decodes=decodes,
            context_tokens=decodes * end,
            pending=0 if submit.outputs else decodes,
            pending_tokens=0 if submit.outputs else decodes * end,
            blocks_in_use=blocks_for(end) - cached,
        )
        promise = promised_hashes(
            submit, max(self.usable(submit.hashes, cached), submit.found_blocks)
        )
        prompt = None
        if (deadline := submit.deadline) and load.queued_prompts:
            seconds = self.load.rates.work_seconds(load.queued_tokens, load.queued_pairs)
            prompt = QueuedPrompt(seconds, deadline.due, deadline.limit, submit.tenant[0])
        self.unanswered[submit.request] = _Sent(load, promise, submit.is_background, prompt)
        self.promised.update(promise)

    def answered(self, request: str) -> None:
        if sent := self.unanswered.pop(request, None):
            self._withdraw(sent.promise)

    def update_load(self, load: Load, now: float) -> None:
        if load.prompt_steps != self.load.prompt_steps:
            self.measured_at = now
        self.load, self.reported_at, self.silence = load, now, 0

    def apply_events(self, events: KVEvents) -> bool:
        """Returns False if cache events were missed, and a new snapshot is needed."""
        if events.snapshot:
            self._clear()
        elif self._event_number is None:
            return True  # a snapshot is on its way
        elif events.number != self._event_number + 1:
            self._clear()
            self._event_number = None
            return False
        self._event_number = events.number
        for tiers, changed in ((self.cached, events.tiers), (self.checkpoints, events.checkpoints)):
            for tier, changes in changed.items():
                held = tiers.setdefault(tier, set())
                held.difference_update(changes.evicted)
                held.update(changes.stored)
        for request, hashes in events.promised.items():
            self._promises[request] = hashes
            self.promised.update(hashes)
        for request in events.settled:
            self._withdraw(self._promises.pop(request, []))
        return True

    def _clear(self) -> None:
        self.cached, self.checkpoints = {"device": set()}, {"device": set()}
        while self._promises:
            self._withdraw(self._promises.popitem()[1])

    def _withdraw(self, hashes: list[bytes]) -> None:
        promised = self.promised
        for block_hash in hashes:
            if count := promised.pop(block_hash) - 1:
                promised[block_hash] = count
