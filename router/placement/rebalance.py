"""Decides whether migrating a running decode pays, in the cost model's terms."""

from collections.abc import Iterable
from typing import NamedTuple

from baton.blocks import blocks_for
from router.placement.cost import AFFINITY, CostModel, convex
from router.placement.view import FULL_POOL, WorkerView

_MARGIN = 0.8  # the target's step time must be below this share of the source's; rates are noisy


class Decode(NamedTuple):
    tokens: int
    choices: int
    remaining: float  # tokens that each choice is expected to add


def is_overloaded(view: WorkerView, costs: CostModel) -> bool:
    return _is_full(view) or _step_time(view) > costs.inter_token_target(view.load.rates)


def best_target(
    decode: Decode, source: WorkerView, workers: Iterable[WorkerView], costs: CostModel
) -> WorkerView | None:
    own = (w for w in workers if w.role == "decode" and not w.load.is_draining)
    gains = {
        target: _gain(decode, source, target, costs)
        for target in own
        if target is not source
        and target.info.fingerprint == source.info.fingerprint
        and blocks_for(decode.tokens + int(decode.remaining)) <= target.info.blocks_total
        and target.has_room(decode.tokens, decode.choices)
        and (_is_full(source) or _step_time(target, decode) < _MARGIN * _step_time(source))
    }
    best = max(gains, key=gains.__getitem__, default=None)
    return best if best and gains[best] > 0 else None


def _gain(decode: Decode, source: WorkerView, target: WorkerView, costs: CostModel) -> float:
    """The seconds that all decodes on both workers gain, less the cost of the migration."""
    unit, limit = costs.targets.ttft, costs.inter_token_target(source.load.rates)

    def latency_cost(worker: WorkerView, sign: int) -> float:
        decodes = worker.expected().decodes + sign * decode.choices
        return decodes * convex(_step_time(worker, decode, sign) / limit)

    before = latency_cost(source, 0) + latency_cost(target, 0)
    saved = before - latency_cost(source, -1) - latency_cost(target, 1)
    # On a full worker, the freed room goes to a request that would otherwise have to wait.
    wait = _is_full(source) * decode.remaining * _step_time(source)
    rates = target.load.rates
    copying = rates.seconds_per_read + blocks_for(decode.tokens) * rates.seconds_per_peer_block
    return (
        unit * (saved * decode.remaining / costs.traffic.output_tokens - AFFINITY) + wait - copying
    )


def _step_time(worker: WorkerView, decode: Decode | None = None, sign: int = 1) -> float:
    """The worker's step time with `decode` added (`sign` 1) or removed (-1)."""
    load, more = worker.expected(), sign * decode.choices if decode else 0
    context = load.context_tokens + (more * decode.tokens if decode else 0)
    return load.rates.step_seconds(load.decodes + more, context)


def _is_full(worker: WorkerView) -> bool:
    info, load = worker.info, worker.load
    is_pool_full = load.non_preemptible_blocks > FULL_POOL * info.blocks_total
    is_tight = load.running >= info.max_running or is_pool_full
    return is_tight and load.waiting > 0
