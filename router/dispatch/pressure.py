"""Estimates, for the autoscaler, how many workers each group needs. Batch items need only one."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

from baton.directory import Pressure
from baton.specs import GroupRole
from router.dispatch.holding import Holding
from router.dispatch.request_state import ModelRouting
from router.placement.cost import CostModel
from router.placement.roles import Backlog
from router.placement.view import WorkerView, in_role

Wanted: TypeAlias = set[tuple[str, frozenset[str]]]  # each a model, and the groups of one account

# The load that one worker should carry. In simulated bursts, higher values made more requests late.
QUEUE_SHARE = 0.1  # of the TTFT target, in queued prompts
FILL = 0.6  # of its KV pool, its batch slots, and the slack between an idle step and the ITL target


def pressures(
    routing: ModelRouting,
    roles: Mapping[str, GroupRole],
    views: Collection[WorkerView],
    wanted: Wanted,
    holding: Holding | None = None,
) -> list[Pressure]:
    """`roles` maps each of the model's groups to its role."""
    found, pools = [], [groups for model, groups in wanted if model == routing.model]
    for group, role in roles.items():
        own, costs = routing.workers_of(views, {group}), routing.costs
        ready = sum(not worker.load.is_draining for worker in own)
        if not own:  # the prompts that it would compute queue on the decode workers
            name = group if role == "prefill" else in_role(group, "prefill")
            users = {other for groups in pools if name in groups for other in groups}
            need = sum(_prefill_need(w, costs) for w in routing.workers_of(views, users))
        elif role == "prefill":
            need = sum(_prefill_need(w, costs) for w in own)
        else:  # an auto group's sum covers both kinds of work, however its workers divide them
            need = sum(max(_prefill_need(w, costs), _decode_need(w, costs)) for w in own)
        if holding and own:
            need += _held_need(holding.backlog(routing, group), role, roles.values(), own, costs)
        names = {group, in_role(group, "decode")}
        is_wanted = role != "prefill" and any(names & groups for groups in pools)
        found.append(Pressure(routing.model, group, ready, need, is_wanted))
    return found


def _held_need(
    held: Backlog,
    role: GroupRole,
    roles: Collection[GroupRole],
    workers: list[WorkerView],
    costs: CostModel,
) -> float:
    """Requests that the router holds back count as they would in the workers' queues."""
    need = 0.0
    if role != "decode" or set(roles) == {"decode"}:
        need += min(held.prompt_seconds / (QUEUE_SHARE * costs.targets.ttft), held.prompts)
    if role != "prefill":
        most = max(worker.load.running for worker in workers)
        need += min(held.streams / max(most, 1) / FILL, held.streams)
    return need


def _prefill_need(worker: WorkerView, costs: CostModel) -> float:
    """A prompt is computed by one worker, so however long it is, it counts for at most one."""
    load = worker.load
    seconds = load.rates.work_seconds(load.queued_tokens, load.queued_pairs)
    return min(seconds / (QUEUE_SHARE * costs.targets.ttft), load.queued_prompts)


def _decode_need(worker: WorkerView, costs: CostModel) -> float:
    info, load, rates = worker.info, worker.load, worker.load.rates
    if not (present := load.running + load.waiting):
        return 0
    # More workers cannot make a step quicker than an idle one.
    idle_step = rates.seconds_per_step
    slack = max(costs.inter_token_target(rates) - idle_step, idle_step / 4)
    shares = (
        (rates.step_seconds(load.decodes, load.context_tokens) - idle_step) / slack,
        load.non_preemptible_blocks * present / max(load.running, 1) / info.blocks_total,
        present / info.max_running,
    )
    return min(max(shares) / FILL, present)
