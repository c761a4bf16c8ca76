"""How many workers each group's load calls for. Queued items call for none but the first."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

from baton.directory import Pressure
from baton.specs import Role
from router.dispatch.request_state import ModelRouting
from router.placement.cost import CostModel
from router.placement.view import WorkerView

Wanted: TypeAlias = set[tuple[str, frozenset[str]]]  # models, with the groups of one account

# What one worker should carry. docs/scaling.md has the simulations that chose them.
QUEUE_SHARE = 0.1  # of the TTFT target, in queued prompts
FILL = 0.6  # of its pool, its batch, and the time between an idle step and the target


def pressures(
    rules: ModelRouting, roles: Mapping[str, Role], workers: Collection[WorkerView], wanted: Wanted
) -> list[Pressure]:
    """`roles` has each of the model's groups."""
    found, pools = [], [groups for model, groups in wanted if model == rules.model]
    for group, role in roles.items():
        own, costs = rules.workers_of(workers, {group}), rules.costs
        ready = sum(not worker.load.is_draining for worker in own)
        users = {name for groups in pools if group in groups for name in groups}
        if role == "decode":
            need = sum(max(_queueing(w, costs), _generating(w, costs)) for w in own)
        else:  # while it has no worker, its prompts queue on the decode workers
            need = sum(_queueing(w, costs) for w in own or rules.workers_of(workers, users))
        found.append(Pressure(rules.model, group, ready, need, role == "decode" and bool(users)))
    return found


def _queueing(worker: WorkerView, costs: CostModel) -> float:
    """A prompt is computed by one worker, so however long it is, it needs no more."""
    load = worker.load
    seconds = load.rates.work_seconds(load.queued_tokens, load.queued_pairs)
    return min(seconds / (QUEUE_SHARE * costs.targets.ttft), load.queued_prompts)


def _generating(worker: WorkerView, costs: CostModel) -> float:
    info, load, rates = worker.info, worker.load, worker.load.rates
    if not (present := load.running + load.waiting):
        return 0
    # More workers cannot make a step quicker than an idle one.
    allowance = max(
        costs.inter_token_target(rates) - rates.seconds_per_step, rates.seconds_per_step / 4
    )
    shares = (
        (rates.step_seconds(load.decodes, load.context_tokens) - rates.seconds_per_step)
        / allowance,
        load.firm_blocks * present / max(load.running, 1) / info.blocks_total,
        present / info.max_running,
    )
    return min(max(shares) / FILL, present)
