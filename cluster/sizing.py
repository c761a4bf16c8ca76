"""Gives each group its KV pools, from an accelerator's memory or this machine's, and its spec."""

from dataclasses import dataclass
from functools import cached_property

import msgspec

from baton.errors import SetupError
from baton.specs import BLOCK_TOKENS, IMAGE_CACHE_BYTES, GroupSpec, ModelSpec, blocks_for
from cluster.config import Config, Group, Model, parse_size
from cluster.weight_size import rank_bytes

_RAY_BYTES = 1 << 30
_PROCESS_BYTES = 300 << 20
# Of what is left after weights. Pools fill slowly, so a second cluster started meanwhile sees the
# same memory as free; at this share both still fit.
_KV_SHARE = 0.4
_MIN_BLOCKS = 2
_GPU_USABLE_SHARE = 0.9
_GPU_WORKSPACE_BYTES = 6 << 30


def show_size(size: float) -> str:
    unit, scale = ("GiB", 1 << 30) if size >= 1 << 30 else ("MiB", 1 << 20)
    return f"{size / scale:.1f} {unit}" if size >= 1 << 20 else f"{size / 1024:.1f} KiB"


@dataclass
class _Need:
    """One group, and what its ranks take before any KV."""

    group: Group
    model: ModelSpec

    @property
    def ranks(self) -> int:
        return self.group.replicas * self.group.layout.ranks

    @cached_property
    def weights(self) -> list[int]:
        layout = self.group.layout
        return [rank_bytes(self.model, layout, rank) for rank in range(layout.ranks)]

    @property
    def host_bytes(self) -> int:
        layout = self.group.layout
        processes = layout.ranks + (layout.ranks > 1)  # one more supervises several ranks
        images = layout.dp * IMAGE_CACHE_BYTES if self.model.architecture.vision else 0
        return self.group.replicas * (sum(self.weights) + processes * _PROCESS_BYTES + images)

    def __str__(self) -> str:
        return f"The group {self.group.name or self.group.role} of {self.model.name}"


def plan_groups(config: Config, models: list[ModelSpec], free: int, cores: int) -> list[GroupSpec]:
    needs = [_needs(model, spec) for model, spec in zip(config.models, models, strict=True)]
    local = [need for own in needs for need in own if not need.group.accelerator]
    share = _local_share(local, config.routers, free) if local else 0
    specs = []
    for model, spec, own in zip(config.models, models, needs, strict=True):
        pools = [(need, _pool_blocks(need, share)) for need in own]
        room = BLOCK_TOKENS * max(blocks for need, blocks in pools if need.group.role == "decode")
        if (model.max_context or 0) > room:
            raise SetupError(
                f"Too little memory: max_context is {model.max_context}, but a decode worker's "
                f"kv_memory holds {room} tokens. Raise --kv-memory or lower --max-context."
            )
        fitted = msgspec.structs.replace(spec, max_context=min(spec.max_context, room))
        specs += [_group_spec(need, fitted, blocks, cores) for need, blocks in pools]
    return specs


def _needs(model: Model, spec: ModelSpec) -> list[_Need]:
    needs = [_Need(group, spec) for group in model.groups if group.replicas]
    for need in needs:
        try:
            need.group.layout.check(spec.architecture)
        except SetupError as error:
            raise SetupError(f"{need} cannot run: {error}.") from None
    return needs


def _local_share(needs: list[_Need], routers: int, free: int) -> int:
    """The pool of each rank on this machine that has no `kv_memory`."""
    base = _RAY_BYTES + _PROCESS_BYTES * routers + sum(need.host_bytes for need in needs)
    pools = sum(need.ranks * parse_size(need.group.kv_memory or 0) for need in needs)
    if base + pools > free:
        asked = f" and {show_size(pools)} for kv_memory (--kv-memory)" if pools else ""
        raise SetupError(
            f"Too little memory: the cluster needs {show_size(base)} for weights and processes"
            f"{asked}, and {show_size(free)} is free. Try fewer replicas or ranks (tp, dp, ep), "
            "or smaller pools."
        )
    unsized = sum(need.ranks for need in needs if need.group.kv_memory is None)
    return int((free - base - pools) * _KV_SHARE / max(unsized, 1))


def _gpu_share(need: _Need) -> int:
    group, weights = need.group, max(need.weights)
    usable = int(group.accelerator_bytes * _GPU_USABLE_SHARE) - _GPU_WORKSPACE_BYTES
    if weights >= usable:
        settings = "tp or ep" if need.model.architecture.experts else "tp"
        raise SetupError(
            f"{need} does not fit: each {group.accelerator} would hold {show_size(weights)} of "
            f"weights, and has room for {show_size(max(usable, 0))}. Raise {settings}."
        )
    if parse_size(group.kv_memory or 0) > usable - weights:
        raise SetupError(
            f"{need} does not fit: its weights leave {show_size(usable - weights)} of each "
            f"{group.accelerator} for kv_memory."
        )
    return usable - weights


def _pool_blocks(need: _Need, local_share: int) -> int:
    group, model = need.group, need.model
    share = _gpu_share(need) if group.accelerator else local_share
    size = share if group.kv_memory is None else parse_size(group.kv_memory)
    block_bytes = model.kv.shard(group.layout).block_bytes
    blocks = size // block_bytes
    if blocks < _MIN_BLOCKS:
        raise SetupError(
            f"Too little memory: kv_memory (--kv-memory) comes to {show_size(size)} a rank, and "
            f"{model.name} needs at least {show_size(_MIN_BLOCKS * block_bytes)}."
        )
    if group.kv_memory is None and not group.accelerator:
        # A tiny model has no use for millions of blocks.
        blocks = min(blocks, max(1 << 16, group.max_running * blocks_for(model.max_context)))
    return blocks


def _group_spec(need: _Need, model: ModelSpec, blocks: int, cores: int) -> GroupSpec:
    group = need.group
    # Ranks that step together want their cores at the same moment, so they cannot take turns.
    together = group.layout.ranks if group.layout.lockstep else group.layout.shards
    return GroupSpec(
        name=group.name or group.role,
        role=group.role,
        model=model,
        replicas=group.replicas,
        kv_blocks=blocks,
        threads=group.threads or max(1, cores // together),
        step_tokens=group.step_tokens,
        max_running=group.max_running,
        max_queued=group.max_queued,
        transfer_timeout=group.transfer_timeout,
        backlog_pace=group.backlog_pace,
        layout=group.layout,
        step_timeout=group.step_timeout,
        accelerator=group.accelerator,
        rank_bytes=max(need.weights),
    )
