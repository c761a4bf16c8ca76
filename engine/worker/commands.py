"""A worker's dealings with its routers. Pure: commands and ticks in, frames and pulls out."""

from collections.abc import Callable
from typing import Protocol

from msgspec.structs import asdict

from baton.messages import Abort, Command, Crowded, Load, Lost, Peer, Prefetch, Resync, Submit
from baton.rates import Tier
from baton.specs import BLOCK_TOKENS
from engine.scheduler.background import BackgroundBudget
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.plan import GrammarMatcher
from engine.scheduler.scheduler import STALL_SECONDS, TICK_SECONDS, Scheduler
from engine.worker.reporter import Reporter, RouterLink
from kvtransfer.messages import Open

# A stream that has just left, or a hot chain, may be about to be leased.
_QUIET_SECONDS = 2


class Transfers(Protocol):
    def pull(self, holder: Peer, lease: Open, attachment: bytes | None) -> None: ...

    def give_up_on(self, holder: str) -> None: ...


class CommandHandler:
    """After each call its owner must plan again."""

    def __init__(
        self,
        scheduler: Scheduler,
        tiers: dict[Tier, BlockPool],
        spare: BackgroundBudget,
        transfers: Transfers,
        load: Callable[[], Load],
        matchers: Callable[[Submit], list[GrammarMatcher] | None] = lambda submit: None,
    ) -> None:
        self._scheduler, self._spare, self._transfers = scheduler, spare, transfers
        self._measure, self._matchers = load, matchers
        self._reporter = Reporter(scheduler, tiers)
        self._crowded_for: set[RouterLink] = set()  # the routers that say so
        self._is_draining = False
        self._stalled = self._quiet = 0.0  # seconds

    @property
    def is_drained(self) -> bool:
        return self._is_draining and self._quiet >= _QUIET_SECONDS

    def handle(self, router: RouterLink, command: Command) -> None:
        match command:
            case Submit():
                self._submit(router, command)
            case Prefetch():
                blocks = len(command.hashes)
                self._submit(
                    router,
                    Submit(
                        **asdict(command),
                        tokens=[0] * (blocks * BLOCK_TOKENS),
                        max_tokens=0,
                        found_blocks=blocks,
                        is_hold=True,
                    ),
                )
            case Abort():
                self._scheduler.abort(command.request, command.choice)
            case Crowded():
                (self._crowded_for.add if command.is_crowded else self._crowded_for.discard)(router)
                self._spare.is_crowded = bool(self._crowded_for)
            case Lost():
                self._transfers.give_up_on(command.worker)
            case Resync():
                self._reporter.snapshot(router, self._load())

    def leave(self, router: RouterLink) -> None:
        """Its link has closed."""
        self.handle(router, Crowded(False))
        for request in self._reporter.remove(router):
            self._scheduler.abort(request)

    def drain(self) -> None:
        """Routers then move its work away. What they have sent already is still taken."""
        self._is_draining, self._quiet = True, 0
        self._reporter.offer(self._scheduler.hot.held_in(self._scheduler.pool), self._load())

    def report(self) -> None:
        self._reporter.report(self._load())

    def tick(self) -> Load:
        """Call it every `TICK_SECONDS`. Returns the load that it found."""
        load = self._load()
        self._reporter.report(load, is_heartbeat=True)
        self._spare.tick(TICK_SECONDS, has_people=bool(load.running or load.waiting))
        self._stalled = self._stalled + TICK_SECONDS if load.waiting and not load.running else 0
        if self._stalled >= STALL_SECONDS:
            self._scheduler.abandon_fills()
        self._quiet += TICK_SECONDS
        return load

    def _load(self) -> Load:
        load = self._measure()
        load.is_draining = self._is_draining
        if load.leases or not self._scheduler.is_idle:
            self._quiet = 0
        return load

    def _submit(self, router: RouterLink, submit: Submit) -> None:
        if self._scheduler.submit(submit, self._matchers(submit)) and submit.source:
            hashes = submit.hashes[: submit.found_blocks]
            image = _last_image(submit, len(hashes) * BLOCK_TOKENS)
            self._transfers.pull(submit.source, Open(submit.request, hashes, submit.promise), image)
        self._reporter.submitted(submit, router)
        self.report()


def _last_image(submit: Submit, position: int) -> bytes | None:
    """The digest of the last image that begins before `position`.

    This prompt, or the next with another question, may leave its end in a block that is not full.
    """
    return next((i.digest for i in reversed(submit.images) if i.start < position), None)
