"""Shares one machine's memory between the workers, and makes their specs."""

import msgspec

from baton.errors import SetupError
from baton.layout import Layout
from baton.specs import BLOCK_TOKENS, GroupSpec, ModelSpec, blocks_for
from cluster.config import Config, Group, parse_size
from cluster.weight_size import rank_bytes

_RAY_BYTES = 1 << 30
_PROCESS_BYTES = 300 << 20
# Of what is left after weights. Pools fill slowly, so a second cluster started meanwhile sees the
# same memory as free; at this share both still fit.
_KV_SHARE = 0.4
_MIN_BLOCKS = 2


def show_size(size: float) -> str:
    unit, scale = ("GiB", 1 << 30) if size >= 1 << 30 else ("MiB", 1 << 20)
    return f"{size / scale:.1f} {unit}" if size >= 1 << 20 else f"{size / 1024:.1f} KiB"


def weight_bytes(model: ModelSpec) -> int:
    return rank_bytes(model, Layout(), 0)


def plan_groups(config: Config, models: list[ModelSpec], free: int, cores: int) -> list[GroupSpec]:
    pairs = list(zip(config.models, models, strict=True))
    groups = [(group, spec) for model, spec in pairs for group in model.groups if group.replicas]
    base = _RAY_BYTES + _PROCESS_BYTES * config.routers
    base += sum(group.replicas * (weight_bytes(spec) + _PROCESS_BYTES) for group, spec in groups)
    pools = sum(group.replicas * parse_size(group.kv_memory or 0) for group, _ in groups)
    if base + pools > free:
        asked = f" and {show_size(pools)} for kv_memory (--kv-memory)" if pools else ""
        raise SetupError(
            f"Too little memory: the cluster needs {show_size(base)} for weights and processes"
            f"{asked}, and {show_size(free)} is free. Try fewer workers or smaller pools."
        )
    unsized = sum(group.replicas for group, _ in groups if group.kv_memory is None)
    share = int((free - base - pools) * _KV_SHARE / max(unsized, 1))

    specs = []
    for model, spec in pairs:
        pools_of = [(g, _pool_blocks(g, spec, share)) for g in model.groups if g.replicas]
        room = BLOCK_TOKENS * max(blocks for g, blocks in pools_of if g.role == "decode")
        if (model.max_context or 0) > room:
            raise SetupError(
                f"Too little memory: max_context is {model.max_context}, but a decode worker's "
                f"kv_memory holds {room} tokens. Raise --kv-memory or lower --max-context."
            )
        fitted = msgspec.structs.replace(spec, max_context=min(spec.max_context, room))
        specs += [_group_spec(group, fitted, blocks, cores) for group, blocks in pools_of]
    return specs


def _pool_blocks(group: Group, model: ModelSpec, share: int) -> int:
    size = share if group.kv_memory is None else parse_size(group.kv_memory)
    blocks = size // model.kv.block_bytes
    if blocks < _MIN_BLOCKS:
        raise SetupError(
            f"Too little memory: kv_memory (--kv-memory) comes to {show_size(size)} a worker, and "
            f"{model.name} needs at least {show_size(_MIN_BLOCKS * model.kv.block_bytes)}."
        )
    if group.kv_memory is None:  # a tiny model has no use for millions of blocks
        blocks = min(blocks, max(1 << 16, group.max_running * blocks_for(model.max_context)))
    return blocks


def _group_spec(group: Group, model: ModelSpec, blocks: int, cores: int) -> GroupSpec:
    return GroupSpec(
        name=group.name or group.role,
        role=group.role,
        model=model,
        replicas=group.replicas,
        kv_blocks=blocks,
        threads=group.threads or cores,
        step_tokens=group.step_tokens,
        max_running=group.max_running,
        max_queued=group.max_queued,
        transfer_timeout=group.transfer_timeout,
        backlog_pace=group.backlog_pace,
    )
