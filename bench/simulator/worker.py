"""A worker's real scheduler, pool, tiers, leases and pulls. Only compute and links are modelled."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import astuple

from baton.messages import Load, Peer, Submit, WorkerInfo
from baton.rates import Rates, Tier, pairs
from baton.specs import Role
from bench.simulator.clock import Clock
from bench.simulator.jobs import OUTPUT_TOKEN, Job
from bench.simulator.profiles import Profile
from decode.policy import DecodePolicy
from engine.calibration import Calibration
from engine.plan import Policy, Sampled
from engine.pool import BlockPool
from engine.reporter import Reporter, Router
from engine.scheduler import STALL_SECONDS, TICK_SECONDS, Plan, Scheduler
from engine.sequence import Sequence
from engine.tiers import Move, Tiers
from kvtransfer.leases import Leases
from kvtransfer.messages import Close, Confirm, Confirmed, Expired, Grant, Open, ToHolder
from kvtransfer.pulls import Pulls, Read
from prefill.policy import PrefillPolicy

FINGERPRINT = b"simulated"
_NEVER = float("inf")  # nothing fails here, so no deadline is needed
_FIRST_ERROR = 1.5  # of the rates that a worker starts with, and must correct
_QUEUE = 1 << 20


@dataclass
class Progress:
    """What has happened to a request, in real tokens and seconds."""

    job: Job
    arrived: float
    computed: int = 0  # of its prompt, on any worker
    generated: int = 0
    first: float | None = None
    last: float | None = None


class _LumpedPolicy(DecodePolicy):
    """A simulated token stands for many of a prompt but for one stream, so each has a budget."""

    chunk = 0

    @property
    def short_tail(self) -> int:
        return self.chunk


class Worker:
    def __init__(
        self,
        name: str,
        role: Role,
        profile: Profile,
        clock: Clock,
        peers: Mapping[str, "Worker"],
        requests: Mapping[str, Progress],
    ) -> None:
        self._name, self._profile, self._clock = name, profile, clock
        self._peers, self._requests, self._rates = peers, requests, profile.grained_rates
        self._stride = profile.stride if role == "decode" else 1
        sizes: dict[Tier, int] = {"host": profile.host_tokens, "disk": profile.disk_tokens}
        tiers = {tier: BlockPool(profile.blocks(size)) for tier, size in sizes.items() if size}
        pool, policy = BlockPool(profile.blocks(profile.pool_tokens)), _policy(role, profile)
        self.calibration = Calibration(Rates(*(r * _FIRST_ERROR for r in astuple(self._rates))))
        self._tiers = Tiers(pool, tiers, self.calibration)
        self.scheduler = scheduler = Scheduler(pool, policy, self._tiers)
        self.reporter = Reporter(scheduler, tiers)
        self._leases: Leases[str] = Leases(pool, scheduler, _NEVER)
        self._pulls = Pulls(pool, scheduler, _NEVER, _QUEUE)
        self._delay = self._rates.trip / 4  # of a message
        self._is_stepping = self._is_ticking = False
        self._free_at: dict[object, float] = {}  # of its link, and of each way to each tier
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
        load.leases = len(self._leases)
        load.rates, load.prompt_steps = self.calibration.rates, self.calibration.prompt_steps
        return load

    def submit(self, order: Submit, router: Router) -> None:
        if self.scheduler.submit(order) and order.source:
            lease = Open(order.request, order.hashes[: order.found_blocks], order.promise)
            self._pulls.open(order.source.id, lease, self._clock.now)
        self.reporter.submitted(order, router)
        if self._is_stepping:
            self.reporter.report(self.load())
        self._changed()

    def _changed(self) -> None:
        self._exchange()
        while not self._is_stepping:
            plan = self.scheduler.plan()
            for fetch in plan.fetches:
                self._pulls.reserved(fetch.request, fetch.first, fetch.blocks, self._clock.now)
            self._exchange()
            self.reporter.report(self.load())
            if plan.spans:
                self._start(plan)
            elif not plan.fetches:
                break
        if not (self._is_stepping or self._is_ticking) and (self._leases or self._is_stalled()):
            self._is_ticking = True
            self._clock.after(TICK_SECONDS, self._tick, 1)

    def _is_stalled(self) -> bool:
        load = self.scheduler.load()
        return bool(load.waiting and not load.running)

    def _tick(self, count: int) -> None:
        """As a real worker's does, it ends stalls and lets leases see the time."""
        if self._is_stalled() and count * TICK_SECONDS < STALL_SECONDS:
            self._clock.after(TICK_SECONDS, self._tick, count + 1)
        else:
            self._is_ticking = False
            if self._is_stalled():
                self.scheduler.abandon_fills()
        self._changed()

    def _start(self, plan: Plan) -> None:
        streams = context = tokens = attended = 0
        for span, (sequence, _) in zip(plan.spans, plan.owners, strict=True):
            count, end = len(span.tokens), span.start + len(span.tokens)
            if count == 1 and sequence.generated:
                streams, context = streams + 1, context + span.start
            else:
                tokens, attended = tokens + count, attended + pairs(span.start, end)
                progress = self._requests[sequence.submit.request]
                progress.computed += count * self._profile.grain
        rates, steps = self._rates, self._stride
        if not streams:
            steps = -(-tokens // self.info.step_tokens)
        seconds = steps * rates.step_seconds(streams, context)
        seconds += rates.work_seconds(tokens, attended)
        amounts = {"stream": streams * steps, "context": context * steps, "pair": attended}
        self.calibration.learn(seconds, step=steps, token=tokens, **amounts)
        self.calibration.prompt_steps += tokens > 0
        self._is_stepping = True
        self._clock.after(seconds, self._end_step, plan)

    def _end_step(self, plan: Plan) -> None:
        owned = zip(plan.spans, plan.owners, strict=True)
        results = [self._sample(owner[0]) if span.pick else Sampled() for span, owner in owned]
        self.scheduler.commit(plan, results)
        self._is_stepping = False
        self._changed()

    def _sample(self, sequence: Sequence) -> Sampled:
        progress, due = self._requests[sequence.submit.request], sequence.submit.max_tokens
        progress.generated += self._stride if progress.generated else 1
        if progress.first is None:
            progress.first = self._clock.now
        if progress.generated >= progress.job.output_tokens:
            progress.last = self._clock.now
        else:
            due = min(1 + (progress.generated - 1) // self._profile.grain, due - 1)
        return Sampled([OUTPUT_TOKEN] * (due - sequence.generated))

    def _exchange(self) -> None:
        clock, pulls = self._clock, self._pulls
        if self._leases:
            for reader, reply in self._leases.advance(clock.now):
                clock.after(self._delay, self._peers[reader]._hear, reply)
        if pulls or pulls.messages:
            pulls.advance(clock.now)
            for holder, message in pulls.messages:
                clock.after(self._delay, self._peers[holder]._serve, self._name, message)
            for read in pulls.reads:
                seconds = self._occupy(
                    "link", self._rates.trip + len(read.local) * self._rates.link
                )
                clock.after(seconds, self._end_read, read, seconds)
            pulls.messages, pulls.reads, pulls.failures = [], [], []
        while self._tiers.moves:
            move = self._tiers.moves.pop(0)
            work = self._rates.trip + len(move.copied) * getattr(self._rates, move.tier)
            seconds = self._occupy((move.tier, move.is_load), work)
            clock.after(seconds, self._end_move, move, seconds)

    def _occupy(self, channel: object, seconds: float) -> float:
        """How long from now the work ends, behind what the channel already has."""
        now = self._clock.now
        self._free_at[channel] = max(self._free_at.get(channel, now), now) + seconds
        return self._free_at[channel] - now

    def _end_read(self, read: Read, seconds: float) -> None:
        self.calibration.fetched(len(read.local), seconds)
        self._pulls.read_ended(read, [b""] * len(read.local))
        self._changed()

    def _end_move(self, move: Move, seconds: float) -> None:
        if move.is_load:
            self.calibration.loaded(move.tier, len(move.copied), seconds)
        self.scheduler.moved(move, len(move.copied))
        self._changed()

    def _hear(self, reply: Grant | Confirmed | Expired) -> None:
        self._pulls.receive(reply, self._clock.now)
        self._changed()

    def _serve(self, reader: str, message: ToHolder) -> None:
        match message:
            case Open():
                self._leases.open(reader, message, self._clock.now)
            case Close():
                self._leases.close(reader, message.request)
            case Confirm():
                blocks = self._leases.confirm(reader, message) or []
                self.scheduler.pool.unpin(blocks)
                reply = Confirmed(message.request, [b""] * len(blocks))
                self._clock.after(self._delay, self._peers[reader]._hear, reply)
        self._changed()


def _policy(role: Role, profile: Profile) -> Policy:
    if role == "prefill":
        return PrefillPolicy(profile.prefill_step // profile.grain, profile.max_running, _QUEUE)
    if profile.grain == 1:
        return DecodePolicy(profile.decode_step, profile.max_running, _QUEUE)
    chunk = profile.decode_step // 2 * profile.stride // profile.grain
    policy = _LumpedPolicy(chunk + profile.max_running, profile.max_running, _QUEUE)
    policy.chunk = chunk
    return policy
