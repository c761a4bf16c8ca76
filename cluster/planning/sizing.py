"""The memory plan: sizes each group's KV pools from GPU or host memory, and builds its spec."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from baton.blocks import BLOCK_TOKENS, CHECKPOINT_BLOCKS, MAX_STATE_DRAFTS
from baton.errors import SetupError
from baton.models.layout import Layout
from baton.pools import PoolSizes, divide_pool, divide_tier
from baton.specs import IMAGE_CACHE_BYTES, Bounds, GroupSpec, ModelSpec
from cluster.config import Config, Model
from cluster.config.group import Group
from cluster.config.sizes import parse_size, show_size
from cluster.hardware.gpus import Gpu
from cluster.planning.gpu_sharing import gpu_shares
from cluster.planning.weight_size import draft_bytes, rank_bytes
from decode.policy import DECODE_STEP_TOKENS

_RAY_BYTES = 1 << 30
_PROCESS_BYTES = 300 << 20
_CUDA_PROCESS_BYTES = 2 << 30  # includes CUDA's libraries, the compiler and pinned buffers
# The KV pools' share of the host memory that weights leave. Pools are committed lazily, so a second
# cluster started meanwhile sees the same memory as free. At this share both still fit.
_KV_SHARE = 0.4
_MAX_TIER_BLOCKS = 1 << 22  # routers keep every block's hash in memory
_MAX_TIER_STATES = _MAX_TIER_BLOCKS // CHECKPOINT_BLOCKS
_GPU_USABLE_SHARE = 0.9
_GPU_WORKSPACE_BYTES = 6 << 30
_GPU_WORKSPACE_SHARE = 0.25  # caps the workspace, since a small GPU runs small models


@dataclass
class _GpuBudget:
    """The GPU memory that each rank of a group may use, and its fraction of the GPU."""

    name: str
    usable: int
    share: float = 1


@dataclass
class _GroupNeeds:
    """One group, and the memory that its ranks need apart from their KV pools."""

    group: Group  # `replicas` is its count when the model uses its whole accelerator budget
    max_replicas: int  # the most that this group can reach, if the others are at their minimum
    bounds: Bounds | None
    model: ModelSpec
    has_prefill: bool  # whether the model has a prefill or an auto group
    gpu: _GpuBudget | None = None

    @cached_property
    def weights(self) -> list[int]:
        layout = self.group.layout
        return [rank_bytes(self.model, layout, rank) for rank in range(layout.ranks)]

    @property
    def host_bytes(self) -> int:
        """The host memory of one replica."""
        layout = self.group.layout
        supervisor = _PROCESS_BYTES if layout.ranks > 1 else 0
        ranks = sum(_CUDA_PROCESS_BYTES if self.gpu else _PROCESS_BYTES + w for w in self.weights)
        images = layout.dp * IMAGE_CACHE_BYTES if self.model.architecture.vision else 0
        tier = self.tier("kv_host_memory")
        # The host tier has a spare slot, and the disk tier may stage two.
        slots = tier.slots + bool(tier.slots) + 2 * bool(self.tier("kv_disk").slots)
        tiers = layout.dp * PoolSizes(tier.blocks, slots).bytes(self.model, Layout())
        return ranks + supervisor + images + tiers

    def tier(self, setting: str) -> PoolSizes:
        """A tier's size covers a whole worker, which stores a replicated KV head only once.

        With `dcp`, each of those shards has an equal part of the blocks.
        """
        model, dcp = self.model, self.group.dcp
        if not (size := parse_size(getattr(self.group, setting) or 0)):
            return PoolSizes(0, 0)
        least = PoolSizes(dcp, 1 if model.state else 0).bytes(model, Layout())
        if size < least:
            what = "one block" if dcp == 1 else f"one block for each of {dcp} shards"
            what += " and one state" if model.state else ""
            raise SetupError(f"{self} has a {setting} below {what}, {show_size(least)}.")
        blocks, slots = divide_tier(model, size, dcp, self.group.state_share)
        return PoolSizes(min(blocks, _MAX_TIER_BLOCKS) // dcp * dcp, min(slots, _MAX_TIER_STATES))

    def __str__(self) -> str:
        return f"The group {self.group.title} of {self.model.name}"


def control_bytes(routers: int) -> int:
    """The host memory of Ray and the routers."""
    return _RAY_BYTES + _PROCESS_BYTES * routers


def plan_groups(
    config: Config,
    models: list[ModelSpec],
    free: int,
    cores: int,
    gpus: Sequence[Gpu] = (),
    preferred_pool: int = 0,
) -> list[GroupSpec]:
    """`preferred_pool` is the default KV pool of a CPU rank in bytes, as long as it fits."""
    needs = [_model_needs(model, spec) for model, spec in zip(config.models, models, strict=True)]
    _assign_gpus([need for own in needs for need in own], gpus)
    local = [need for own in needs for need in own if not need.group.accelerator]
    share = _default_cpu_pool(local, config.routers, free, preferred_pool) if local else 0
    specs = []
    for model, spec, own in zip(config.models, models, needs, strict=True):
        # A context that nobody asked for is cut to fit, so that it never crowds out the states.
        pools = [(need, _pool_sizes(need, share, model.max_context or 0)) for need in own]
        decode_pools = (n.blocks * need.group.dcp for need, n in pools if need.group.can_decode)
        tokens = BLOCK_TOKENS * max(decode_pools)
        if (model.max_context or 0) > tokens:
            raise SetupError(
                f"Too little memory: max_context is {model.max_context}, but a decode worker's "
                f"kv_memory holds {tokens} tokens. Raise --kv-memory or lower --max-context."
            )
        fitted = msgspec.structs.replace(spec, max_context=min(spec.max_context, tokens))
        specs += [_group_spec(need, fitted, n, share, cores, config) for need, n in pools]
    return specs


def _model_needs(model: Model, spec: ModelSpec) -> list[_GroupNeeds]:
    groups = [group for group in model.groups if group.replicas]
    has_prefill = any(group.role != "decode" for group in groups)
    needs, budget = [], model.scaling.accelerators
    for group, peak in zip(groups, _peak_replicas(groups, budget), strict=True):
        bounds = group.replicas if isinstance(group.replicas, Bounds) else None
        others = sum(
            other.min_replicas * other.layout.ranks for other in groups if other is not group
        )
        max_replicas = group.max_replicas
        if budget:
            max_replicas = min(max_replicas, (budget - others) // group.layout.ranks)
        at_peak = msgspec.structs.replace(group, replicas=peak)
        needs.append(_GroupNeeds(at_peak, max_replicas, bounds, spec, has_prefill))
    for need in needs:
        try:
            need.group.layout.check(spec.architecture)
        except SetupError as error:
            raise SetupError(f"{need} cannot run: {error}.") from None
        if spec.state and (need.group.draft_tokens or 0) > MAX_STATE_DRAFTS:
            raise SetupError(
                f"{need} has draft_tokens {need.group.draft_tokens}, but the model's window or "
                f"recurrent layers allow at most {MAX_STATE_DRAFTS}. Lower it, or leave it out."
            )
    return needs


def _peak_replicas(groups: list[Group], budget: int | None) -> list[int]:
    """Returns the replica counts at peak load. An accelerator budget goes to decode first."""
    counts = [group.min_replicas if budget else group.max_replicas for group in groups]
    if budget:
        left = budget - sum(group.min_replicas * group.layout.ranks for group in groups)
        for index, group in sorted(enumerate(groups), key=lambda entry: not entry[1].can_decode):
            more = min(group.max_replicas - group.min_replicas, left // group.layout.ranks)
            counts[index], left = group.min_replicas + more, left - more * group.layout.ranks
    return counts


def _assign_gpus(needs: list[_GroupNeeds], gpus: Sequence[Gpu]) -> None:
    for need in needs:
        if kind := need.group.accelerator:
            need.gpu = _GpuBudget(kind, int(need.group.accelerator_bytes * _GPU_USABLE_SHARE))
    local = [need for need in needs if need.group.local_gpu]
    shares = gpu_shares([need.group for need in local], len(gpus))
    for need, share in zip(local, shares, strict=True):
        smallest = min(gpus, key=_usable)  # Ray may give a rank any of them
        need.gpu = _GpuBudget(smallest.name, int(_usable(smallest) * share), share)


def _usable(gpu: Gpu) -> int:
    return min(gpu.free, int(gpu.memory * _GPU_USABLE_SHARE))


def _default_cpu_pool(needs: list[_GroupNeeds], routers: int, free: int, preferred: int) -> int:
    """Returns the KV pool size of each local CPU rank that has no `kv_memory`.

    The preferred size is kept while it fits. Otherwise adding a replica would restart the others.
    """
    tiers = any(need.group.kv_host_memory for need in needs)
    base = control_bytes(routers) + sum(need.max_replicas * need.host_bytes for need in needs)
    cpu_needs = [need for need in needs if not need.gpu]
    on_cpu = [(n.max_replicas * n.group.layout.ranks, n.group.kv_memory) for n in cpu_needs]
    pools = sum(ranks * parse_size(size or 0) for ranks, size in on_cpu)
    if base + pools > free:
        asked = f" and {show_size(pools)} for kv_memory (--kv-memory)" if pools else ""
        raise SetupError(
            f"Too little memory: the cluster needs {show_size(base)} for weights and processes"
            f"{' with their kv_host_memory' * tiers}{asked}, and {show_size(free)} is free. "
            "Try fewer replicas or ranks (tp, dp, ep), or smaller pools."
        )
    unsized = sum(ranks for ranks, size in on_cpu if size is None)
    each = (free - base - pools) / max(unsized, 1)
    return preferred if 0 < preferred <= each else int(each * _KV_SHARE)


def _gpu_pool(need: _GroupNeeds, gpu: _GpuBudget) -> int:
    group, weights = need.group, max(need.weights)
    usable = gpu.usable - min(_GPU_WORKSPACE_BYTES, int(gpu.usable * _GPU_WORKSPACE_SHARE))
    gpu_name = gpu.name if gpu.share == 1 else f"{gpu.share:.0%} share of the {gpu.name}"
    if weights >= usable:
        settings = "tp or ep" if need.model.architecture.experts else "tp"
        advice = f"Raise {settings}" if gpu.share == 1 else "Run fewer workers"
        advice += ", free the GPU's memory, or use --device cpu" if group.local_gpu else ""
        raise SetupError(
            f"{need} does not fit: each {gpu_name} would hold {show_size(weights)} of "
            f"weights, and has room for {show_size(usable)}. {advice}."
        )
    if parse_size(group.kv_memory or 0) > usable - weights:
        raise SetupError(
            f"{need} does not fit: its weights leave {show_size(usable - weights)} of each "
            f"{gpu_name} for kv_memory."
        )
    return usable - weights


def _pool_sizes(need: _GroupNeeds, cpu_pool: int, context: int) -> PoolSizes:
    group, model = need.group, need.model
    share = _gpu_pool(need, need.gpu) if need.gpu else cpu_pool
    size = share if group.kv_memory is None else parse_size(group.kv_memory)
    layout, running = group.layout, _scheduler_settings(need)["max_running"]
    sizes = divide_pool(model, layout, size, running, share=group.state_share, context=context)
    if not sizes.is_enough(model):
        least = PoolSizes.least(model)
        needed = PoolSizes(least.blocks, least.slots + 1).bytes(model, layout)  # with slot 0
        states = f", as it keeps {least.slots} states or more" if least.slots else ""
        raise SetupError(
            f"Too little memory: kv_memory (--kv-memory) comes to {show_size(size)} a rank, and "
            f"{model.name} needs at least {show_size(needed)}{states}."
        )
    is_capped = group.kv_memory is None and not need.gpu
    return sizes.capped(model, layout, running) if is_capped else sizes


def _scheduler_settings(need: _GroupNeeds) -> dict[str, Any]:
    """Returns the group's scheduler settings, with its device's defaults for those not given."""
    defaults = {"step_tokens": 256, "max_running": 64, "max_queued": 128, "backlog_pace": 12}
    if need.gpu:
        # Short steps keep a decode worker's ITL low. With no prefill worker it needs longer ones.
        decode_tokens = DECODE_STEP_TOKENS if need.has_prefill else 2048
        tokens = decode_tokens if need.group.role == "decode" else 8192
        defaults = {"step_tokens": tokens, "max_running": 256, "max_queued": 512, "backlog_pace": 0}
    defaults["draft_tokens"] = MAX_STATE_DRAFTS if need.model.state else 32
    given = {name: getattr(need.group, name) for name in defaults}
    return defaults | {name: value for name, value in given.items() if value is not None}


def _group_spec(
    need: _GroupNeeds, model: ModelSpec, sizes: PoolSizes, share: int, cores: int, config: Config
) -> GroupSpec:
    group, gpu = need.group, need.gpu
    # Ranks that step together need their cores at the same moment, so they cannot share them.
    together = group.layout.ranks if group.layout.lockstep else group.layout.shards
    pool = 0 if gpu else sizes.bytes(model, group.layout)
    host, disk = need.tier("kv_host_memory"), need.tier("kv_disk")
    return GroupSpec(
        name=group.title,
        role=group.role,
        model=model,
        replicas=need.bounds.awake if need.bounds else group.max_replicas,
        bounds=need.bounds,
        drain_timeout=group.drain_timeout,
        accounts=group.accounts,
        nodes=group.nodes,
        kv_blocks=sizes.blocks,
        state_slots=sizes.slots,
        state_share=group.state_share if model.state else None,
        threads=group.threads or max(1, cores // together),
        transfer_timeout=group.transfer_timeout,
        host_blocks=host.blocks,
        disk_blocks=disk.blocks,
        host_states=host.slots,
        disk_states=disk.slots,
        disk_folder=str(config.disk_folder),
        layout=group.layout,
        step_timeout=group.step_timeout,
        device="cuda" if gpu else "cpu",
        accelerator=gpu.name if gpu else None,
        gpu_share=gpu.share if gpu else 1,
        gpu_bytes=gpu.usable if gpu else 0,
        measures_pool=gpu is not None and group.kv_memory is None,
        rank_bytes=max(need.weights),
        draft_bytes=draft_bytes(model, group.layout, 0),
        host_bytes=need.host_bytes + group.layout.ranks * pool,
        default_pool=0 if gpu or group.kv_memory is not None else share,
        **_scheduler_settings(need),
    )
