"""A simulated worker: the real `EngineCore`, with modelled compute and links."""

import math

from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS
from baton.messages import Command, Peer, Submit, WorkerInfo
from baton.pauses import PauseBound
from baton.rates import LONG_SPAN_TOKENS, Tier, pairs
from baton.specs import GroupRole
from bench.simulator.coasting import ROUNDING, CoastingScheduler
from bench.simulator.drafts import DraftPlanner, Drafts
from bench.simulator.exchange import Exchange, Site
from bench.simulator.grain import GrainedPolicy, PartialBlocks, grained
from bench.simulator.network import Process
from bench.simulator.runners import Counting, Runner, is_decode
from bench.simulator.stepping import Replica
from decode.policy import AutoPolicy, DecodePolicy
from engine.scheduler.batch import Plan, Policy
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Work
from engine.scheduler.offload import TierCopy
from engine.scheduler.plan import StepOutput
from engine.worker.commands import TICK_SECONDS, CommandHandler
from engine.worker.core import EngineCore
from engine.worker.reporter import RouterLink

FINGERPRINT = b"simulated"
_INITIAL_ERROR = 1.5  # a worker's rates start too high by this factor, and it must correct them
_LEARNED = 1e-4  # an error so small is not worth the time that correcting it takes
_MAX_LESSONS = 16  # from one run of steps
_MAX_REST = 32  # steps, before a prompt that waits for spare time is planned again
_MAX_CHUNKS = 8  # in one run, so that loads stay fresh and the scheduler soon chooses again
_SETTLED = 1.1  # a factor of `StepLimit`
_NO_DRAFTS = Drafts()


class Worker(EngineCore):
    scheduler_type = CoastingScheduler
    scheduler: CoastingScheduler

    def __init__(self, name: str, role: GroupRole, site: Site, runner: Runner) -> None:
        profile, self._clock = site.profile, site.network.clock
        self._site, self._runner, self._rates = site, runner, profile.grained_rates
        self._counting = runner if isinstance(runner, Counting) else None
        self.process = Process(name, self._clock)
        sizes: dict[Tier, int] = {"host": profile.host_tokens, "disk": profile.disk_tokens}
        tiers = {tier: BlockPool(profile.blocks(size)) for tier, size in sizes.items() if size}
        target = (site.targets or profile.targets).inter_token
        bound = PauseBound(target, profile.shares_hardware, profile.dp > 1)
        self._grained = policy = GrainedPolicy(_policy(role, site), profile.grain)
        blocks = profile.blocks(profile.pool_tokens) // profile.dcp
        super().__init__(blocks, policy, tiers, dcp=profile.dcp, bound=bound)
        rates = replace(profile.rates, seconds_between_steps=profile.step_overhead / _INITIAL_ERROR)
        self.calibration.rates = grained(rates, profile.grain, _INITIAL_ERROR)
        self.calibration.shortest_step = profile.step_seconds(Work(decodes=1))
        scheduler, site.partial_blocks[name] = self.scheduler, PartialBlocks()
        scheduler.counting, scheduler.grain = self._counting if site.coasts else None, profile.grain
        scheduler.partial_blocks, scheduler.peers = site.partial_blocks[name], site.partial_blocks
        self.exchange: Exchange = Exchange(self, self.process, site, runner, self._changed)
        site.exchanges[name] = self.exchange
        self.commands = CommandHandler(self)
        self._replica = self._join_replica(role)
        self._planner = DraftPlanner(profile) if profile.draft_tokens else None
        self._plan, self._drafts, self._steps_ended, self._steps_begun = Plan(), _NO_DRAFTS, 0, 0
        self._is_ticking = self._has_news = False
        self._free_at: dict[tuple[Tier, bool], float] = {}  # for each tier and direction
        self.info = WorkerInfo(
            peer=Peer(name, "", ""),
            model="",
            group=role,
            role=role,
            pid=0,
            shard_pids=[],
            kernels="",
            fingerprint=FINGERPRINT,
            block_bytes=0,
            blocks_total=scheduler.pool.size,
            tier_blocks={tier: own.size for tier, own in tiers.items()},
            max_running=profile.max_running,
            step_tokens=policy.step_tokens,
            mixed_prefill_tokens=policy.mixed_prefill_tokens,
            hardware="shared" if profile.shares_hardware else "",
            lockstep=self._replica.name if bound.lockstep else "",
        )

    def now(self) -> float:
        return self._clock.now

    def handle(self, router: RouterLink, command: Command) -> None:
        self._replica.cut()
        if isinstance(command, Submit) and not command.max_tokens:
            command = self._with_tail(command)
        self.commands.handle(router, command)
        self._changed()

    def leave(self, router: RouterLink) -> None:
        self._replica.cut()
        self.commands.leave(router)
        self._changed()

    def begin(self) -> tuple[Plan, float]:
        scheduler = self.scheduler
        self._plan = plan = self._next_plan()
        if self._has_news:
            self._has_news = False
            self.commands.report()
        self._steps_ended, self._steps_begun, self._drafts = 0, 1, self._choose_drafts(plan)
        plan.work = self.work_of(0)
        if not (plan.spans or scheduler.coasts):
            self._keep_ticking(is_stepping=False)
            return plan, math.inf
        steps = (scheduler.tokens_to_stop - ROUNDING) / self._drafts.tokens
        if self._backlog():
            return plan, 1  # it may pause after each
        return plan, max(math.ceil(min(steps, self._repeats(plan))), 1)

    def work_of(self, step: int) -> Work:
        """`Work.of`, with the decodes that coast, and long spans counted in real tokens."""
        depth, yielded = self._drafts
        grain, streams = self.scheduler.grain, len(self.scheduler.coasts)
        context = self.scheduler.context + streams * step * yielded / grain
        guesses, guess_context = streams * depth, context * depth
        tokens = long_pairs = long_context = short_context = 0.0
        short_pairs = guess_context / grain
        for span, (sequence, _) in zip(self._plan.spans, self._plan.owners, strict=True):
            count = len(span.tokens)
            start = span.start + step * count
            if is_decode(span, sequence):
                streams, context = streams + 1, context + start
                continue
            # A prompt's last simulated token stands for the half of a block that a transfer leaves.
            real = min(BLOCK_TOKENS / 2 / grain, 1) if count == 1 else 1
            tokens, attended = tokens + real * count, real * pairs(start, start + count)
            if count * grain >= LONG_SPAN_TOKENS:
                long_pairs, long_context = long_pairs + attended, long_context + start
            else:
                short_pairs, short_context = short_pairs + attended, short_context + start
        attention = short_pairs, short_context, long_pairs, long_context
        amounts = context, tokens, *attention, depth, guesses, guess_context, streams
        return Work(1, streams + guesses, *amounts)  # type: ignore[arg-type]  # some are fractions

    def catch_up(self, ended: int, begun: int) -> None:
        if self._plan.spans and begun > self._steps_begun:
            self.scheduler.repeat(self._plan, begun - self._steps_begun)
        tokens = (ended - self._steps_ended) * self._drafts.tokens
        self._steps_ended, self._steps_begun = ended, begun
        self._has_news |= self.scheduler.advance(tokens)

    def end(self, steps: int, first_seconds: float) -> float:
        plan, scheduler = self._plan, self.scheduler
        if not (plan.spans or scheduler.coasts):
            return 0
        self._learn(plan, steps, first_seconds)
        self.catch_up(steps, steps)
        if plan.spans:
            self._commit_chunks(plan, steps)
        self.limit.waited = 0
        if self._has_news:
            # Only time-outs and pacing need the grants that say nothing but "still computing".
            is_watched = self._site.transfer_timeout < math.inf or self._site.profile.backlog_pace
            self.advance_transfers(stepped=bool(is_watched))
        for sequence, _ in plan.owners:
            scheduler.coast(sequence)
        if pause := (backlog := self._backlog()) and self.pause_after(plan, first_seconds, backlog):
            self.commands.report()
        return pause

    def _next_plan(self) -> Plan:
        scheduler, streams = self.scheduler, len(self.scheduler.coasts)
        had_streams = self.limit.replica_work is not None
        if self._site.profile.dp == 1:  # otherwise the last vote has counted them
            coasting = Work(1, streams, round(scheduler.context), streams=streams)
            self.limit.replica_work = coasting if streams else None
        self._grained.coasting, plan = streams, Plan(has_streams=bool(streams))
        is_due = had_streams and not self.limit.replica_work  # `StepLimit` must see them gone
        while is_due or scheduler.needs_plan:
            self.dispatch(plan := scheduler.plan(), self._clock.now)
            self._has_news = True
            if plan.spans or not plan.fetches:  # a fetch may have ended at once
                break
        return plan

    def _repeats(self, plan: Plan) -> float:
        """For how many steps the plan can be repeated: one prompt's chunks, short of its end."""
        if not plan.spans:
            owed = self.scheduler.guard.resting_steps if self.scheduler.needs_plan else 0
            return min(owed, _MAX_REST) or math.inf
        sequence, count = plan.owners[0][0], len(plan.spans[0].tokens)
        # Without streams, steps are long, and the scheduler's time matters little.
        is_steady = self._site.coasts and self.limit.replica_work and len(plan.spans) == 1
        if not is_steady or sequence.is_background or self.exchange.leases:
            return 1
        if sequence.submit.deadline and self.scheduler.guard.spare < math.inf:
            return 1
        most = min(1 + max(sequence.num_pending - 1, 0) // count, _MAX_CHUNKS)
        # While the step limit is learning, each chunk differs from the last.
        starts = range(plan.spans[0].start, plan.spans[0].start + most * count, count)
        factors = (self.limit.factor(start, count) for start in starts)
        return next((max(n, 1) for n, factor in enumerate(factors) if factor > _SETTLED), most)

    def _commit_chunks(self, plan: Plan, steps: int) -> None:
        (sequence, _), span = plan.owners[0], plan.spans[0]
        if steps > 1:
            span.tokens = sequence.tokens[span.start : span.start + steps * len(span.tokens)]
        owned = zip(plan.spans, plan.owners, strict=True)
        results = [self._runner.run(span, owner) for span, (owner, _) in owned]
        self.commit(StepOutput(plan.spans, results, None))  # `_learn` has calibrated
        self._has_news = True

    def _choose_drafts(self, plan: Plan) -> Drafts:
        streams, context = len(self.scheduler.coasts), self.scheduler.context
        if not (self._planner and streams):
            return _NO_DRAFTS
        if replica := self.limit.replica_work:
            streams, context = max(streams, replica.streams), max(context, replica.context)
        is_alone = streams == 1 and self._site.profile.dp == 1 and not plan.spans
        seconds = math.inf if is_alone else self.limit.draft_seconds([], plan.spare_seconds)
        return self._planner.choose(streams, context, seconds)

    def _learn(self, plan: Plan, steps: int, seconds: float) -> None:
        work, calibration = plan.work, self.calibration
        if self.policy.generates:  # otherwise it never has streams, and limits no step
            self.limit.record_step(plan.spans, work, seconds)
        calibration.prompt_steps += steps * (work.tokens > 0)
        for _ in range(min(steps, _MAX_LESSONS) if self._planner else 0):
            calibration.record_yield(work, self._drafts.tokens)
        for _ in range(min(steps, _MAX_LESSONS)):
            if abs(work.seconds(calibration.rates) / seconds - 1) < _LEARNED:
                break
            calibration.learn(seconds, **work.amounts())

    def _backlog(self) -> int:
        profile = self._site.profile
        if not (profile.backlog_pace and profile.shares_hardware and profile.dp == 1):
            return 0
        return len(self.exchange.pulls.awaited_holders(self._clock.now))

    def _with_tail(self, submit: Submit) -> Submit:
        """A real prefill worker leaves under 16 real tokens, and not a simulated block's worth."""
        if not self._counting or self.scheduler.grain == 1:
            return submit
        tail = self._counting.tail(submit)
        return replace(submit, tokens=submit.tokens + tail[:-1]) if len(tail) > 1 else submit

    def _join_replica(self, role: GroupRole) -> Replica:
        site, profile = self._site, self._site.profile
        replica = site.newest_replicas.get(role)
        if replica is None or len(replica.members) == profile.dp:
            own = self.process if profile.dp == 1 else Process(self.process.name, self._clock)
            site.newest_replicas[role] = replica = Replica(profile, own, site.replicas)
        replica.members.append(self)
        return replica

    def _changed(self) -> None:
        self.advance_transfers()
        self._has_news = True
        if not self._replica.is_stepping:
            self._replica.begin()
        elif self.scheduler.has_waiting or not (self._plan.spans or self.scheduler.coasts):
            self._replica.cut()
        self._keep_ticking(is_stepping=True)

    def _keep_ticking(self, *, is_stepping: bool) -> None:
        if self._is_ticking:
            return
        is_waiting = not is_stepping and (self.exchange.leases or not self.scheduler.is_idle)
        if is_waiting or self._site.has_heartbeats:
            self._is_ticking = True
            self.process.after(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._is_ticking, is_stepping = False, self._replica.is_stepping
        if self._site.has_heartbeats or not (self._plan.spans or self.scheduler.coasts):
            self.commands.tick()
        if self.commands.is_drained:
            self.process.kill()
        elif self.exchange.leases or self.exchange.pulls or self.scheduler.needs_plan:
            self._changed()
        else:
            self._keep_ticking(is_stepping=is_stepping)

    def _start_copy(self, copy: TierCopy) -> None:
        channel, now, rates = (copy.tier, copy.is_load), self._clock.now, self._rates
        work = rates.seconds_per_read + len(copy.indices) * rates.seconds_per_block(copy.tier)
        self._free_at[channel] = end = max(self._free_at.get(channel, now), now) + work
        self.process.after(end - now, self._end_copy, copy, end - now)

    def _end_copy(self, copy: TierCopy, seconds: float) -> None:
        self._runner.copy(copy)
        self.end_copy(copy, len(copy.indices), seconds)
        self._changed()


def _policy(role: GroupRole, site: Site) -> Policy:
    profile, limits = site.profile, (site.profile.max_running, site.max_queued)
    if role == "prefill":
        return site.prefill_policy(profile.prefill_step, *limits)
    if role == "decode":
        return DecodePolicy(profile.decode_step, *limits, profile.backlog_pace)
    pace, beside = profile.backlog_pace, profile.decode_step
    return AutoPolicy(profile.prefill_step, *limits, pace, decode_step_tokens=beside)
