"""The body of `/admin/status`. Its keys are public, so it shares no struct with the links."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from baton.directory import Counts
from baton.messages import DraftCount, DraftSource, Load
from baton.rates import Tier
from baton.specs import GroupRole, GroupSpec, Role
from router.dispatch import counters
from router.dispatch.counters import by_label
from router.placement.headroom import busy_share
from router.placement.view import WorkerView


class GpuStatus(Struct):
    utilization: float
    memory_used: int
    memory_total: int


class RatesStatus(Struct):
    """A worker's measured rates, in seconds."""

    step: float
    stream: float
    context: float
    token: float
    pair: float
    trip: float
    link: float
    host: float
    disk: float


class TierStatus(Struct):
    blocks_cached: int
    blocks_total: int


class SlotsStatus(Struct):
    """A worker's pool of states."""

    in_use: int
    cached: int
    total: int
    slot_bytes: int


class BackgroundStatus(Struct):
    running: int
    waiting: int
    blocks_in_use: int


class DraftStatus(Struct):
    drafted: int
    accepted: int


class WorkerStatus(Struct):
    id: str
    state: Literal["ready", "draining"]
    node: str
    role: Role
    role_changes: int
    model: str
    group: str
    pid: int
    shard_pids: list[int]
    kernels: str
    blocks_total: int
    block_bytes: int
    running: int
    waiting: int
    queued_prompts: int
    queued_tokens: int
    queued_pairs: int
    streams: int
    context_tokens: int
    blocks_in_use: int
    blocks_cached: int
    leases: int
    kv_bytes_received: int
    kv_read_seconds: float
    failed_transfers: int
    slow_transports: list[str]
    preemptions: int
    images_encoded: int
    grammars_compiled: int
    blocks_loaded: int
    failed_copies: int
    prompt_steps: int
    rates: RatesStatus
    gpu: GpuStatus | None
    background: BackgroundStatus
    drafted_tokens: int
    accepted_drafts: int
    drafts: dict[DraftSource, DraftStatus]
    tiers: dict[Tier, TierStatus]
    slots: SlotsStatus | None
    busy: float


class LoadingStatus(Struct):
    id: str
    progress: float
    error: str | None


class GroupStatus(Struct):
    model: str
    name: str
    role: GroupRole
    replicas: dict[Literal["min", "max"], int]
    ready_replicas: int
    tp: int
    dcp: int
    dp: int
    ep: int
    device: str
    draft: str | None


class HistogramStatus(Struct):
    """`counts` has one more entry than `bounds`, and is not cumulative."""

    bounds: list[float]
    counts: list[int]
    sum: float


class TransferTotals(Struct):
    completed: int
    failed: int
    bytes: int
    seconds: float


class ModelTotals(Struct):
    requests: dict[Literal["completed", "aborted", "failed", "refused"], int]
    tokens: dict[Literal["input", "cached_input", "output"], int]
    cached_by_tier: dict[str, int]
    under_way: dict[Literal["placed", "unplaced"], int]
    transfers: TransferTotals
    drafts: dict[DraftSource, DraftStatus]
    ttft: HistogramStatus
    inter_token: HistogramStatus


class Status(Struct):
    ready: bool
    requests: int
    routers: int
    failovers: int
    moves: int
    late_refusals: int
    tool_schema_fallbacks: int
    workers: list[WorkerStatus]
    loading: list[LoadingStatus]
    groups: list[GroupStatus]
    totals: dict[str, ModelTotals]


def worker_status(worker: WorkerView) -> WorkerStatus:
    info, load = worker.info, worker.load
    rates, gpu, background = load.rates, load.gpu, load.background or Load()
    drafts = dict.fromkeys(counters.DRAFT_SOURCES, DraftCount()) | load.drafts
    slots = SlotsStatus(load.states_in_use, load.states_cached, info.states_total, info.state_bytes)
    return WorkerStatus(
        id=worker.id,
        state="draining" if load.is_draining else "ready",
        node=info.peer.node,
        role=worker.role,
        role_changes=load.role_changes,
        model=info.model,
        group=info.group,
        pid=info.pid,
        shard_pids=info.shard_pids,
        kernels=info.kernels,
        blocks_total=info.blocks_total,
        block_bytes=info.block_bytes,
        running=load.running,
        waiting=load.waiting,
        queued_prompts=load.queued_prompts,
        queued_tokens=load.queued_tokens,
        queued_pairs=load.queued_pairs,
        streams=load.decodes,
        context_tokens=load.context_tokens,
        blocks_in_use=load.blocks_in_use,
        blocks_cached=load.blocks_cached,
        leases=load.leases,
        kv_bytes_received=load.kv_bytes_received,
        kv_read_seconds=load.kv_read_seconds,
        failed_transfers=load.failed_transfers,
        slow_transports=load.slow_transports,
        preemptions=load.preemptions,
        images_encoded=load.images_encoded,
        grammars_compiled=load.grammars_compiled,
        blocks_loaded=load.blocks_loaded,
        failed_copies=load.failed_copies,
        prompt_steps=load.prompt_steps,
        rates=RatesStatus(
            step=rates.seconds_per_step,
            stream=rates.seconds_per_decode,
            context=rates.seconds_per_context_token,
            token=rates.seconds_per_token,
            pair=rates.seconds_per_pair,
            trip=rates.seconds_per_read,
            link=rates.seconds_per_peer_block,
            host=rates.seconds_per_host_block,
            disk=rates.seconds_per_disk_block,
        ),
        gpu=GpuStatus(gpu.utilization, gpu.memory_used, gpu.memory_total) if gpu else None,
        background=BackgroundStatus(
            background.running, background.waiting, background.blocks_in_use
        ),
        drafted_tokens=load.drafted_tokens,
        accepted_drafts=load.accepted_drafts,
        drafts={source: DraftStatus(n.drafted, n.accepted) for source, n in drafts.items()},
        tiers={
            tier: TierStatus(len(worker.cached.get(tier, ())), total)
            for tier, total in info.tier_blocks.items()
        },
        slots=slots if info.states_total else None,
        busy=busy_share(worker),
    )


def group_status(group: GroupSpec, workers: Iterable[WorkerView]) -> GroupStatus:
    bounds, layout = group.bounds, group.layout
    least, most = (bounds.min, bounds.max) if bounds else (group.replicas, group.replicas)
    own = (w for w in workers if (w.info.model, w.info.group) == (group.model.name, group.name))
    return GroupStatus(
        model=group.model.name,
        name=group.name,
        role=group.role,
        replicas={"min": least, "max": most},
        ready_replicas=sum(not worker.load.is_draining for worker in own) // layout.dp,
        tp=layout.tp,
        dcp=layout.dcp,
        dp=layout.dp,
        ep=layout.ep,
        device=group.device,
        draft=group.model.draft.name if group.model.draft else None,
    )


def model_totals(counts: Counts, model: str) -> ModelTotals:
    drafted = by_label(counts, model, "drafted", counters.DRAFT_SOURCES)
    accepted = by_label(counts, model, "accepted", counters.DRAFT_SOURCES)
    return ModelTotals(
        requests=by_label(counts, model, "requests", counters.OUTCOMES),
        tokens=by_label(counts, model, "tokens", counters.TOKEN_KINDS),
        cached_by_tier=by_label(counts, model, "cached", counters.CACHE_TIERS),
        under_way=by_label(counts, model, counters.IN_FLIGHT, ("placed", "unplaced")),
        transfers=TransferTotals(
            **by_label(counts, model, "transfers", ("completed", "failed")),
            **by_label(counts, model, "transfer", ("bytes", "seconds")),
        ),
        drafts={source: DraftStatus(drafted[source], accepted[source]) for source in drafted},
        ttft=HistogramStatus(**counters.histogram_of(counts, model, "ttft")),
        inter_token=HistogramStatus(**counters.histogram_of(counts, model, "inter_token")),
    )
