"""The step loop's logic, shared by workers, the simulator and the GPU benchmarks. Pure.

A step is `scheduler.plan`, the runner's `step`, then `commit`. While the runner works, a worker
calls `dispatch` and reports the previous step. A subclass provides the clock, threads and I/O.
"""

from typing import NamedTuple, Protocol

from baton.messages import Load, Peer, Submit
from baton.pauses import PauseBound
from baton.rates import Rates, Tier
from baton.specs import DraftSpec
from engine.scheduler.background import BackgroundBudget
from engine.scheduler.batch import Plan, Policy
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration, Work
from engine.scheduler.offload import OffloadManager, TierCopy
from engine.scheduler.plan import GrammarMatcher, ImageSlot, StepOutput
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import NO_SHIFT, DraftShift, Sequence
from engine.scheduler.speculation import Speculator
from engine.scheduler.step_limit import StepLimit
from kvtransfer.leases import Leases
from kvtransfer.messages import Open
from kvtransfer.pulls import Pulls

_MAX_SLEEP = 2 / 3  # of the bound on pauses; the rest is for the step that follows
_PACED_SHARE = 0.8  # of a set ITL target, which a step and its sleep may take together


class Exchange(Protocol):
    leases: Leases
    pulls: Pulls

    def pull(self, holder: Peer, lease: Open, attachment: bytes | None) -> None: ...

    def advance(self, *, stepped: bool = False) -> None: ...


class States(NamedTuple):
    """The state pool of a model with window or recurrent layers."""

    slots: int
    blocks: int  # a slot's size, in blocks
    tiers: dict[Tier, BlockPool]


class EngineCore:
    exchange: Exchange  # set by a subclass that has links; planning and `commit` do not need it
    scheduler_type = Scheduler

    def __init__(
        self,
        num_blocks: int,
        policy: Policy,
        tiers: dict[Tier, BlockPool],
        overlaps: bool = False,
        dcp: int = 1,
        bound: PauseBound | None = None,
        draft: DraftSpec | None = None,
        states: States | None = None,
    ) -> None:
        """`num_blocks` is each rank's."""
        self.policy, self._bound = policy, bound or PauseBound()
        pool = BlockPool(num_blocks * dcp, dcp=dcp)
        self.calibration = calibration = Calibration(Rates())
        self.offload = offload = OffloadManager(pool, tiers, calibration)
        self.state_offload = states and OffloadManager(
            BlockPool(states.slots), states.tiers, calibration, states.blocks
        )
        self.budget, speculator = BackgroundBudget(calibration), None
        if drafter := policy.drafter():
            speculator = Speculator(drafter, calibration, pool, draft, bool(states))
        # One of the last step's streams, and when that step ended.
        self._last_step: tuple[Sequence | None, float] = None, 0.0
        self._speculates = speculator is not None
        self.limit = limit = StepLimit(calibration, self._bound)
        shift = DraftShift(1, 1 if draft.architecture.state_layers else 0) if draft else NO_SHIFT
        self.scheduler = self.scheduler_type(
            pool,
            policy,
            offload,
            self.budget,
            speculator,
            overlaps,
            limit,
            shift,
            self.state_offload,
            self.now,
        )

    def dispatch(self, plan: Plan, now: float) -> None:
        """Starts the plan's KV transfers and image encodings."""
        for fetch in plan.fetches:
            self.exchange.pulls.reserved(*fetch, now)
        for slot in plan.images:
            self._encode_image(slot)
        self.advance_transfers()

    def ballot(self, plan: Plan) -> list[int]:
        """What a worker in lockstep tells its peers before it runs the plan."""
        return [plan.has_streams, *plan.work]

    def record_vote(self, plan: Plan, largest: list[int]) -> None:
        """Takes the maxima of all the workers' ballots. Call it before the next plan or commit."""
        own, rates = plan.work, self.calibration.rates
        has_streams, plan.work = bool(largest[0]), Work(*largest[1:])
        if plan.work.tokens and not own.tokens:  # a peer's prompt uses up the same streams' time
            decodes, guard = plan.work.decode_seconds(rates), self.scheduler.guard
            guard.update(decodes * has_streams)
            guard.record([], plan.work.seconds(rates) - decodes)
        self.limit.replica_work = plan.work if has_streams else None
        self.budget.replica_has_streams = has_streams

    def commit(self, output: StepOutput) -> None:
        """Applies a step's output to the oldest uncommitted plan, and updates the cost model."""
        self.scheduler.commit(plan := self.scheduler.in_flight[0], output.results)
        slept, self.limit.waited = self.limit.waited, 0
        if not self._bound.lockstep and any(span.draft for span in plan.spans):
            plan.work = Work.of_step(plan.spans)  # the runner may have dropped drafts
        if self._speculates:
            results = zip(plan.spans, output.results, strict=True)
            if counts := [len(result.tokens) for span, result in results if span.is_decode]:
                self.calibration.record_yield(plan.work, sum(counts) / len(counts))
        if output.seconds is not None:
            self._record_interval(plan, slept)
            self.limit.record_step(plan.spans, plan.work, output.seconds)
            self.calibration.record_step(plan.work, output.seconds)
        if not plan.work.tokens:
            self.calibration.record_launch(output.launch_seconds)

    def pause_after(self, plan: Plan, seconds: float, backlog: int) -> float:
        """How long to sleep after a step of `seconds`. The next step's prompts get less time."""
        # Sleeping leaves the cores to prefill workers, so a worker that acts as one never does.
        is_helping = not all(sequence.generates for sequence, _ in plan.owners)
        if plan.spare_seconds and not is_helping:  # without any, a prompt waits for the next step
            wanted = self.policy.pace(backlog) * self.calibration.shortest_step - seconds
            longest = _MAX_SLEEP * self._bound.seconds(self.calibration.idle_rates)
            ceiling = self._bound.ceiling(self.calibration.rates, self.calibration.draft_speedup)
            self.limit.waited = max(min(wanted, longest, _PACED_SHARE * ceiling - seconds), 0)
        return self.limit.waited

    def advance_transfers(self, *, stepped: bool = False) -> None:
        """Call it after `commit`, so that leases pin new blocks before a plan can evict them."""
        self.exchange.advance(stepped=stepped)
        for offload in filter(None, (self.offload, self.state_offload)):
            while offload.copies:
                self._start_copy(offload.copies.pop(0))

    def end_copy(self, copy: TierCopy, num_copied: int, seconds: float) -> None:
        offload = self.state_offload if copy.is_state and self.state_offload else self.offload
        if copy.is_load and num_copied == len(copy.indices):
            self.calibration.record_load(copy.tier, num_copied * offload.entry_blocks, seconds)
        offload.end_copy(copy, num_copied)
        self.scheduler.end_load(copy, num_copied)

    def load(self) -> Load:
        load = self.scheduler.load()
        load.leases, load.draft_speedup = len(self.exchange.leases), self.calibration.draft_speedup
        load.rates, load.prompt_steps = self.calibration.rates, self.calibration.prompt_steps
        return load

    def now(self) -> float:
        """The time in seconds, from any start. It stands still unless a subclass has a clock."""
        return 0.0

    def matchers(self, submit: Submit) -> list[GrammarMatcher] | None:
        return None

    def _record_interval(self, plan: Plan, slept: float) -> None:
        """Counts only if a stream of the last step went straight on."""
        if not self._bound.inter_token:
            return
        owners, now = (sequence for sequence, _ in plan.owners), self.now()
        (stream, ended), streams = self._last_step, [s for s in owners if s.is_streaming]
        if stream in streams:
            self.calibration.record_interval(plan.work, now - ended - slept)
        self._last_step = streams[-1] if streams else None, now

    def _start_copy(self, copy: TierCopy) -> None:
        raise NotImplementedError

    def _encode_image(self, slot: ImageSlot) -> None:
        raise NotImplementedError
