"""A worker's real desk, scheduler, pool and tiers. Only compute and links are modelled."""

from dataclasses import dataclass, field

from msgspec.structs import astuple

from baton.messages import Command, Load, Peer, WorkerInfo
from baton.rates import Rates, Tier, pairs
from baton.specs import Role
from bench.simulator.exchange import Exchange
from bench.simulator.network import Network, Process
from bench.simulator.profiles import Profile
from bench.simulator.runners import Runner, is_stream
from decode.policy import DecodePolicy
from engine.scheduler.background import BackgroundBudget
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.offload import Move, OffloadManager
from engine.scheduler.plan import Policy
from engine.scheduler.scheduler import TICK_SECONDS, Plan, Scheduler
from engine.worker.commands import CommandHandler
from engine.worker.reporter import RouterLink
from prefill.policy import PrefillPolicy

FINGERPRINT = b"simulated"
_FIRST_ERROR = 1.5  # of the rates that a worker starts with, and must correct


@dataclass
class Site:
    """What the workers of one run have in common."""

    profile: Profile
    network: Network
    transfer_timeout: float = float("inf")
    max_queued: int = 1 << 20
    has_heartbeats: bool = False  # which a run without faults can do without
    exchanges: dict[str, Exchange] = field(default_factory=dict)


class _LumpedPolicy(DecodePolicy):
    """A simulated token stands for many of a prompt but for one stream, so each has a budget."""

    chunk = 0

    @property
    def short_tail(self) -> int:
        return self.chunk


class Worker:
    def __init__(self, name: str, role: Role, site: Site, runner: Runner) -> None:
        profile, self._clock = site.profile, site.network.clock
        self._site, self._runner, self._rates = site, runner, profile.grained_rates
        self._stride = profile.stride if role == "decode" else 1
        self.process = Process(name, self._clock)
        sizes: dict[Tier, int] = {"host": profile.host_tokens, "disk": profile.disk_tokens}
        tiers = {tier: BlockPool(profile.blocks(size)) for tier, size in sizes.items() if size}
        pool, policy = BlockPool(profile.blocks(profile.pool_tokens)), _policy(role, site)
        self.calibration = Calibration(Rates(*(r * _FIRST_ERROR for r in astuple(self._rates))))
        self.tiers, spare = (
            OffloadManager(pool, tiers, self.calibration),
            BackgroundBudget(self.calibration),
        )
        self.scheduler = Scheduler(pool, policy, self.tiers, spare)
        self.exchange = site.exchanges[name] = Exchange(
            self.process,
            site.network,
            site.exchanges,
            self.scheduler,
            runner,
            rates=self._rates,
            timeout=site.transfer_timeout,
            on_change=self._changed,
            on_read=self.calibration.fetched,
        )
        self.commands = CommandHandler(self.scheduler, tiers, spare, self.exchange, self.load)
        self._is_stepping = self._is_ticking = False
        self._free_at: dict[tuple[Tier, bool], float] = {}  # of each way to each tier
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
            blocks_total=pool.size,
            tier_blocks={tier: own.size for tier, own in tiers.items()},
            max_running=profile.max_running,
            step_tokens=step // profile.grain,
            short_tail=policy.short_tail // self._stride,
        )

    def load(self) -> Load:
        load = self.scheduler.load()
        load.leases = len(self.exchange.leases)
        load.rates, load.prompt_steps = self.calibration.rates, self.calibration.prompt_steps
        return load

    def handle(self, router: RouterLink, command: Command) -> None:
        self.commands.handle(router, command)
        self._changed()

    def leave(self, router: RouterLink) -> None:
        self.commands.leave(router)
        self._changed()

    def _changed(self) -> None:
        self._transfer()
        while not self._is_stepping:
            plan, pulls = self.scheduler.plan(), self.exchange.pulls
            for fetch in plan.fetches:
                pulls.reserved(fetch.request, fetch.first, fetch.blocks, self._clock.now)
            self._transfer()
            self.commands.report()
            if plan.spans:
                self._start(plan)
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

    def _start(self, plan: Plan) -> None:
        streams = context = tokens = attended = 0
        for span, (sequence, _) in zip(plan.spans, plan.owners, strict=True):
            if is_stream(span, sequence):
                streams, context = streams + 1, context + span.start
            else:
                tokens += len(span.tokens)
                attended += pairs(span.start, span.start + len(span.tokens))
        rates, steps = self._rates, self._stride
        if not streams:
            steps = -(-tokens // self.info.step_tokens)
        seconds = steps * rates.step_seconds(streams, context)
        seconds += rates.work_seconds(tokens, attended)
        self.calibration.learn(
            seconds,
            seconds_per_step=steps,
            seconds_per_token=tokens,
            seconds_per_decode=streams * steps,
            seconds_per_context_token=context * steps,
            seconds_per_pair=attended,
        )
        self.calibration.prompt_steps += tokens > 0
        self._is_stepping = True
        self.process.after(seconds, self._end_step, plan)

    def _end_step(self, plan: Plan) -> None:
        owned = zip(plan.spans, plan.owners, strict=True)
        self.scheduler.commit(plan, [self._runner.run(span, owner) for span, (owner, _) in owned])
        self._is_stepping = False
        if self._site.has_heartbeats:
            self.exchange.advance(stepped=True)
        self._changed()

    def _transfer(self) -> None:
        self.exchange.advance()
        while self.tiers.moves:
            move, now = self.tiers.moves.pop(0), self._clock.now
            way = move.tier, move.is_load
            work = self._rates.seconds_per_read + len(move.copied) * self._rates.seconds_per_block(
                move.tier
            )
            self._free_at[way] = max(self._free_at.get(way, now), now) + work
            seconds = self._free_at[way] - now
            self.process.after(seconds, self._end_move, move, seconds)

    def _end_move(self, move: Move, seconds: float) -> None:
        self._runner.copy(move)
        if move.is_load:
            self.calibration.loaded(move.tier, len(move.copied), seconds)
        self.scheduler.moved(move, len(move.copied))
        self._changed()


def _policy(role: Role, site: Site) -> Policy:
    profile, limits = site.profile, (site.profile.max_running, site.max_queued)
    if role == "prefill":
        return PrefillPolicy(profile.prefill_step // profile.grain, *limits)
    if profile.grain == 1:
        return DecodePolicy(profile.decode_step, *limits)
    chunk = profile.decode_step // 2 * profile.stride // profile.grain
    policy = _LumpedPolicy(chunk + profile.max_running, *limits)
    policy.chunk = chunk
    return policy
