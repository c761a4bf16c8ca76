"""A simulated worker: the real `EngineCore`, with modelled compute and links."""

from dataclasses import dataclass

from msgspec.structs import astuple

from baton.messages import Command, Peer, WorkerInfo
from baton.pauses import PauseBound
from baton.rates import Rates, Tier
from baton.specs import Role
from bench.simulator.exchange import Exchange, Site
from bench.simulator.network import Process
from bench.simulator.runners import Runner, is_decode
from decode.policy import DecodePolicy
from engine.scheduler.batch import Plan, Policy
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Work
from engine.scheduler.offload import TierCopy
from engine.scheduler.plan import Span, StepOutput
from engine.worker.commands import TICK_SECONDS, CommandHandler
from engine.worker.core import EngineCore
from engine.worker.reporter import RouterLink
from prefill.policy import PrefillPolicy

FINGERPRINT = b"simulated"
_INITIAL_ERROR = 1.5  # a worker's rates start too high by this factor, and it must correct them


@dataclass
class _CoarsePolicy(DecodePolicy):
    """Has separate budgets, since a simulated token stands for one decode or many prompt tokens."""

    chunk: int = 0

    @property
    def mixed_prefill_tokens(self) -> int:
        return self.chunk


class _CoarseBound(PauseBound, frozen=True):
    """A simulated step stands for `stride` real ones, each with its room for prompts."""

    stride: int = 1

    def room(self, rates: Rates, decodes: float, waited: float = 0) -> float:
        return self.stride * super().room(rates, decodes, waited)


class Worker(EngineCore):
    def __init__(self, name: str, role: Role, site: Site, runner: Runner) -> None:
        profile, self._clock = site.profile, site.network.clock
        self._site, self._runner, self._rates = site, runner, profile.grained_rates
        self._stride = profile.stride if role == "decode" else 1
        self.process = Process(name, self._clock)
        sizes: dict[Tier, int] = {"host": profile.host_tokens, "disk": profile.disk_tokens}
        tiers = {tier: BlockPool(profile.blocks(size)) for tier, size in sizes.items() if size}
        bound = _CoarseBound((site.targets or profile.targets).inter_token, stride=self._stride)
        blocks = profile.blocks(profile.pool_tokens)
        super().__init__(blocks, _policy(role, site), tiers, bound=bound)
        self.calibration.rates = Rates(*(rate * _INITIAL_ERROR for rate in astuple(self._rates)))
        self.exchange: Exchange = Exchange(self, self.process, site, runner, self._changed)
        site.exchanges[name] = self.exchange
        self.commands = CommandHandler(self)
        self._is_stepping = self._is_ticking = False
        self._free_at: dict[tuple[Tier, bool], float] = {}  # for each tier and direction
        step = profile.decode_step if role == "decode" else profile.prefill_step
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
            blocks_total=self.scheduler.pool.size,
            tier_blocks={tier: own.size for tier, own in tiers.items()},
            max_running=profile.max_running,
            step_tokens=step // profile.grain,
            mixed_prefill_tokens=self.policy.mixed_prefill_tokens // self._stride,
        )

    def now(self) -> float:
        return self._clock.now

    def handle(self, router: RouterLink, command: Command) -> None:
        self.commands.handle(router, command)
        self._changed()

    def leave(self, router: RouterLink) -> None:
        self.commands.leave(router)
        self._changed()

    def _changed(self) -> None:
        self.advance_transfers()
        while not self._is_stepping:
            self.dispatch(plan := self.scheduler.plan(), self._clock.now)
            self.commands.report()
            if plan.spans:
                self._start_step(plan)
            elif not plan.fetches:
                break
        is_waiting = not self._is_stepping and (self.exchange.leases or not self.scheduler.is_idle)
        if (is_waiting or self._site.has_heartbeats) and not self._is_ticking:
            self._is_ticking = True
            self.process.after(TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._is_ticking = False
        if self._site.has_heartbeats or not self._is_stepping:
            self.commands.tick()
        if self.commands.is_drained:
            self.process.kill()
        else:
            self._changed()

    def _start_step(self, plan: Plan) -> None:
        decodes, prompts = list[Span](), list[Span]()
        for span, (sequence, _) in zip(plan.spans, plan.owners, strict=True):
            (decodes if is_decode(span, sequence) else prompts).append(span)
        work = Work.of(decodes, prompts)
        steps = self._stride if decodes else -(-work.tokens // self.info.step_tokens)
        work = work._replace(
            steps=steps, decodes=work.decodes * steps, context=work.context * steps
        )
        seconds = work.seconds(self._rates)
        self.limit.record_step(plan.spans, work, seconds)
        self.calibration.record_step(work, seconds)
        self._is_stepping = True
        self.process.after(seconds, self._end_step, plan)

    def _end_step(self, plan: Plan) -> None:
        owned = zip(plan.spans, plan.owners, strict=True)
        results = [self._runner.run(span, owner) for span, (owner, _) in owned]
        self.commit(StepOutput(plan.spans, results, None))  # `_start_step` has calibrated
        self._is_stepping = False
        if self._site.has_heartbeats:
            self.exchange.advance(stepped=True)
        self._changed()

    def _start_copy(self, copy: TierCopy) -> None:
        channel, now, rates = (copy.tier, copy.is_load), self._clock.now, self._rates
        work = rates.seconds_per_read + len(copy.indices) * rates.seconds_per_block(copy.tier)
        self._free_at[channel] = end = max(self._free_at.get(channel, now), now) + work
        self.process.after(end - now, self._end_copy, copy, end - now)

    def _end_copy(self, copy: TierCopy, seconds: float) -> None:
        self._runner.copy(copy)
        self.end_copy(copy, len(copy.indices), seconds)
        self._changed()


def _policy(role: Role, site: Site) -> Policy:
    profile, limits = site.profile, (site.profile.max_running, site.max_queued)
    if role == "prefill":
        return PrefillPolicy(profile.prefill_step // profile.grain, *limits)
    if profile.grain == 1:
        return DecodePolicy(profile.decode_step, *limits)
    chunk = profile.decode_step // 2 * profile.stride // profile.grain
    return _CoarsePolicy(chunk + profile.max_running, *limits, chunk=chunk)
