"""Sends an uncached prompt through a chosen pair of workers, and measures the KV transfer."""

import time
from dataclasses import dataclass
from itertools import cycle, islice, product

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.hashing import reusable_blocks
from cluster.checks.subject import Completion, Subject, new_salt

MOST_PAIRS = 16
_COUNTER_SECONDS = 5  # how long a worker's counters may take to reach every router
_NETWORK_ADVICE = (
    "The decode worker's log has the reason. Let the two nodes reach each other on all ports, "
    "give UCX_NET_DEVICES a network that they share, and run `baton doctor` on both."
)


class Drafts(Struct):
    drafted: int = 0
    accepted: int = 0


class Slots(Struct):
    slot_bytes: int


class Worker(Struct):
    id: str
    role: str
    state: str
    model: str
    group: str
    node: str
    kernels: str
    block_bytes: int
    kv_bytes_received: int
    kv_read_seconds: float
    failed_transfers: int
    slow_transports: list[str] = []
    drafts: dict[str, Drafts] = {}  # by source
    slots: Slots | None = None  # if the model has a state
    is_auto: bool = False  # `read_status` sets it, from the worker's group

    def can(self, role: str) -> bool:
        """An auto worker can be pinned to either job, whatever its role now."""
        return self.state == "ready" and (self.is_auto or self.role == role)

    @property
    def is_on_gpu(self) -> bool:
        return self.kernels.startswith("cuda")


class Group(Struct):
    model: str
    name: str
    tp: int
    dp: int
    ep: int
    role: str = ""
    dcp: int = 1
    draft: str | None = None


class Status(Struct):
    workers: list[Worker]
    groups: list[Group]

    @property
    def absent(self) -> list[str]:
        """The groups that have no ready worker: they are scaled to zero, loading or lost."""
        ready = {worker.group for worker in self.workers if worker.state == "ready"}
        return [group.name for group in self.groups if group.name not in ready]


@dataclass(frozen=True)
class Pair:
    prefill: Worker
    decode: Worker

    @property
    def groups(self) -> tuple[str, str]:
        return self.prefill.group, self.decode.group

    @property
    def ends(self) -> set[str]:
        return {self.prefill.id, self.decode.id}

    def __str__(self) -> str:
        return " to ".join(f"{end.group} on {end.node}" for end in (self.prefill, self.decode))


@dataclass
class Transfer:
    completion: Completion
    size: int
    seconds: float


class TransferError(Exception):
    def __init__(self, detail: str, advice: str) -> None:
        super().__init__(detail)
        self.advice = advice


def read_status(subject: Subject) -> Status:
    """Returns the workers and groups of the subject's model only."""
    status = subject.caller.ask("/admin/status", Status)
    groups = [group for group in status.groups if group.model == subject.name]
    auto = {group.name for group in groups if group.role == "auto"}
    own = (worker for worker in status.workers if worker.model == subject.name)
    return Status([replace(worker, is_auto=worker.group in auto) for worker in own], groups)


def all_pairs(workers: list[Worker]) -> list[Pair]:
    """Pairs prefill with decode workers, taking one worker for each group and node."""
    # The first against the last, so that an auto group on a single node has a pair too.
    prefills = {(w.group, w.node): w for w in reversed(workers) if w.can("prefill")}
    decodes = {(w.group, w.node): w for w in workers if w.can("decode")}
    pairs = product(reversed(prefills.values()), decodes.values())
    return [Pair(prefill, decode) for prefill, decode in pairs if prefill is not decode]


def bounded(pairs: list[Pair]) -> list[Pair]:
    """Picks pairs that cover every pair of groups, and then as many nodes as the limit allows."""
    left, chosen, groups, ends = list(pairs), list[Pair](), set[tuple[str, str]](), set[str]()
    most = max(MOST_PAIRS, len({pair.groups for pair in pairs}))
    while left and len(chosen) < most:
        pair = max(left, key=lambda pair: (pair.groups not in groups, len(pair.ends - ends)))
        left.remove(pair)
        chosen.append(pair)
        groups.add(pair.groups)
        ends.update(pair.ends)
    return chosen


def with_every_reader(pairs: list[Pair], workers: list[Worker]) -> list[Pair]:
    """Adds a pair for each other decode worker, since each GPU may have its own network rail."""
    covered = {pair.decode.id for pair in pairs}
    others = (worker for worker in workers if worker.can("decode") and worker.id not in covered)
    added = []
    for pair, reader in zip(cycle(pairs), others):
        # An auto worker cannot read from itself.
        holders = (w for w in (pair.prefill, *workers) if w.can("prefill") and w.id != reader.id)
        added += [Pair(holder, reader) for holder in islice(holders, 1)]
    return pairs + added


def measure_transfer(subject: Subject, pair: Pair, tokens: list[int], max_tokens: int) -> Transfer:
    before = _counters(subject, pair.decode)
    completion = complete_on(subject, pair.decode, pair.prefill.id, tokens, max_tokens)
    slots = pair.decode.slots
    blocks = reusable_blocks(completion.prompt_tokens, has_state=bool(slots))
    expected = blocks * pair.decode.block_bytes + (slots.slot_bytes if slots and blocks else 0)
    deadline = time.monotonic() + _COUNTER_SECONDS
    while True:
        after = _counters(subject, pair.decode)
        size = after.kv_bytes_received - before.kv_bytes_received
        if after.failed_transfers > before.failed_transfers:
            raise TransferError("a transfer failed, and the prompt was recomputed", _NETWORK_ADVICE)
        if size >= expected:
            return Transfer(completion, size, after.kv_read_seconds - before.kv_read_seconds)
        if time.monotonic() > deadline:
            raise TransferError(f"{size:,} of {expected:,} bytes of KV crossed", _NETWORK_ADVICE)
        time.sleep(0.05)


def complete_on(
    subject: Subject, decode: Worker, prefill: str, tokens: list[int], max_tokens: int
) -> Completion:
    """Uses a new cache salt, so nothing is cached. `prefill` is a worker's id, or `local`."""
    pins = {"x_baton_decode": decode.id, "x_baton_prefill": prefill}
    found = subject.complete(tokens, max_tokens, new_salt(), **pins)
    if (found.prefill, found.decode) != (prefill, decode.id):
        raise TransferError(
            f"work for {prefill} and {decode.id} ran on {found.prefill!r} and {found.decode!r}",
            "A proxy in front must pass x-baton headers both ways.",
        )
    if found.cached_tokens:
        raise TransferError(
            f"{found.cached_tokens} tokens of a prompt with a new salt were cached",
            "A proxy in front must pass the field cache_salt on.",
        )
    return found


def _counters(subject: Subject, worker: Worker) -> Worker:
    for found in read_status(subject).workers:
        if found.id == worker.id:
            return found
    raise SetupError(f"The worker {worker.id} has gone.")
