"""Keeps the history of sessions that are likely to return, in the pools and their tiers. Pure.

Routers say what to keep, with the rate of returns to expect at each age of the pause. That rate is
the hits that a block earns for each second in memory, so a pool that must give up a session gives
up the one with the lowest. Each pool decides for itself: a tier may keep what the KV pool cannot.
"""

from bisect import bisect_right
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import filterfalse
from math import inf

from baton.blocks import BLOCK_TOKENS
from baton.hashing import checkpoints_near
from baton.messages import Keep, NextTurn, Outlook, Submit
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.offload import OffloadManager

_MAX_SESSIONS = 4096  # that one pool keeps, since ranking them looks at them all
_MAX_OVERLAP = 8  # poolfuls of hashes that its sessions may list, as each lists a shared prefix
_MAX_ANCHORS = 32_768
_SWEEP_SECONDS = 1
_ACTIVE_SECONDS = 300  # after its last request, for which an account counts as sharing the worker


@dataclass(slots=True)
class _Absence:
    owner: bytes
    began: float
    outlook: Outlook
    is_over: bool = False  # the next turn is here, and waits to be admitted

    def worth(self, now: float) -> float:
        if self.is_over:
            return inf
        index = bisect_right(self.outlook, (now - self.began, inf))
        return self.outlook[index][1] if index < len(self.outlook) else 0


class _Keeper:
    """The sessions that one pool keeps, by their anchors."""

    def __init__(self, pool: BlockPool, now: Callable[[], float]) -> None:
        self._pool, self._now = pool, now
        self.sessions: dict[bytes, tuple[_Absence, list[bytes]]] = {}
        self._blocks = Counter[bytes]()  # for each account; no two accounts share a block
        self._listed = 0
        self._ranks: dict[bytes, list[tuple[float, int, bytes]]] = {}
        self._ranked_at = -inf
        pool.give_up = self._give_up

    def keep(self, anchor: bytes, pause: _Absence, hashes: list[bytes]) -> None:
        pool, before, hashes = self._pool, self._pool.num_kept, hashes[: self._pool.size]
        pool.keep(hashes)
        self.sessions[anchor] = pause, hashes
        self._blocks[pause.owner] += pool.num_kept - before
        self._listed += len(hashes)
        self._ranked_at = -inf
        while len(self.sessions) > _MAX_SESSIONS or self._listed > _MAX_OVERLAP * pool.size:
            self._give_up()

    def release(self, anchor: bytes) -> None:
        if session := self.sessions.pop(anchor, None):
            (pause, hashes), before = session, self._pool.num_kept
            self._pool.release(hashes)
            self._listed -= len(hashes)
            self._blocks[pause.owner] -= before - self._pool.num_kept
            if not self._blocks[pause.owner]:
                del self._blocks[pause.owner]

    def claim(self, anchor: bytes) -> None:
        if anchor in self.sessions:
            self.sessions[anchor][0].is_over, self._ranked_at = True, -inf

    def share(self, is_shared: bool) -> None:
        self._pool.on_pressure = self._leave_room_for_others if is_shared else None

    def _leave_room_for_others(self) -> None:
        """Cuts what each account keeps to half of the blocks that are not in use."""
        pool, half = self._pool, (self._pool.size - self._pool.in_use) // 2
        for owner in [owner for owner, listed in self._blocks.items() if listed > half]:
            own = (hashes for pause, hashes in self.sessions.values() if pause.owner == owner)
            held = pool.count_unpinned(set[bytes]().union(*own))
            while held > half:
                _, hashes = self.sessions[anchor := self._least_worth([owner])]
                self.release(anchor)
                held -= pool.count_unpinned(filterfalse(pool.is_kept, hashes))

    def _give_up(self) -> None:
        """An account that keeps less than the average loses nothing, whatever others' rates are."""
        total, accounts = self._blocks.total(), len(self._blocks)
        owners = [owner for owner, own in self._blocks.items() if own * accounts >= total]
        self.release(self._least_worth(owners))

    def _least_worth(self, owners: list[bytes]) -> bytes:
        """Among equals it is the newest, since that has longest to wait."""
        if (now := self._now()) - self._ranked_at >= _SWEEP_SECONDS:
            self._ranks, self._ranked_at = defaultdict(list), now
            for order, (anchor, (pause, _)) in enumerate(self.sessions.items()):
                self._ranks[pause.owner].append((pause.worth(now), -order, anchor))
            for ranks in self._ranks.values():
                ranks.sort(reverse=True)
        for owner in owners:
            ranks = self._ranks[owner]
            while ranks and ranks[-1][2] not in self.sessions:
                ranks.pop()
        return min(ranks[-1] for owner in owners if (ranks := self._ranks[owner]))[2]


class Retention:
    def __init__(
        self, blocks: OffloadManager, states: OffloadManager | None, now: Callable[[], float]
    ) -> None:
        self._now, self._pool = now, blocks.pool
        self._blocks = [_Keeper(pool, now) for pool in (blocks.pool, *blocks.pools.values())]
        state_pools = (states.pool, *states.pools.values()) if states else ()
        self._states = [_Keeper(pool, now) for pool in state_pools]
        self._keepers = self._blocks + self._states
        self._awaited = OrderedDict[bytes, NextTurn]()  # by anchor, even if nothing is kept
        self._claims: dict[bytes, str] = {}  # for an anchor, the request that is its next turn
        self._accounts = OrderedDict[bytes, float]()  # when each last sent a request
        self._next_sweep = -inf

    def keep(self, keep: Keep) -> None:
        self.release(keep.anchor)
        self._awaited[keep.anchor] = keep.next_turn
        if len(self._awaited) > _MAX_ANCHORS:
            self._awaited.popitem(last=False)
        if not keep.outlook:
            self._pool.pin(blocks := self._pool.match(keep.hashes))
            self._pool.promote(blocks)
            self._pool.unpin(blocks)
            return
        pause, hashes = _Absence(keep.owner, self._now(), keep.outlook), keep.hashes
        for keeper in self._blocks:
            keeper.keep(keep.anchor, pause, hashes)
        # The next turn goes on from the reply's end, or if that is rewritten, from the prompt's.
        ends = checkpoints_near(keep.prompt_tokens) | checkpoints_near(len(hashes) * BLOCK_TOKENS)
        if checkpoints := [hashes[end // BLOCK_TOKENS - 1] for end in sorted(ends) if end]:
            for keeper in self._states:
                keeper.keep(keep.anchor, pause, checkpoints)

    def release(self, anchor: bytes) -> None:
        self._awaited.pop(anchor, None)
        self._claims.pop(anchor, None)
        for keeper in self._keepers:
            keeper.release(anchor)

    def claim(self, submit: Submit) -> list[bytes]:
        """Returns the anchors of the pauses that it ends. Their blocks stay while it waits."""
        if submit.is_background:
            return []
        self._accounts[submit.tenant[0]] = self._now()
        self._accounts.move_to_end(submit.tenant[0])
        found = filter(self._awaited.__contains__, submit.hashes)
        anchors = [anchor for anchor in found if self._awaited[anchor].matches(submit)]
        for anchor in anchors:
            del self._awaited[anchor]
            self._claims[anchor] = submit.request
            for keeper in self._keepers:
                keeper.claim(anchor)
        return anchors

    def advance(self, is_prefilling: Callable[[str], bool]) -> None:
        """Releases the histories that their next turns have pinned, and those past their time."""
        for anchor, request in list(self._claims.items()):
            if not is_prefilling(request):
                self.release(anchor)
        if (now := self._now()) < self._next_sweep:
            return
        self._next_sweep = now + _SWEEP_SECONDS
        for keeper in self._keepers:
            for anchor, (pause, _) in list(keeper.sessions.items()):
                if now - pause.began >= pause.outlook[-1][0] and not pause.is_over:
                    keeper.release(anchor)
        self._share()

    def _share(self) -> None:
        accounts, earliest = self._accounts, self._now() - _ACTIVE_SECONDS
        while accounts and next(iter(accounts.values())) < earliest:
            accounts.popitem(last=False)
        for keeper in self._keepers:
            keeper.share(len(accounts) > 1)
