"""Whether moving a running stream pays, in the cost model's terms."""

from collections.abc import Iterable
from typing import NamedTuple

from baton.specs import blocks_for
from router.placement.cost import AFFINITY, CostModel, convex
from router.placement.view import FULL_POOL, WorkerView

_MARGIN = 0.8  # of its old pace, that a stream must gain, since measured rates are noisy


class Stream(NamedTuple):
    tokens: int
    choices: int
    remaining: float  # tokens that each choice is expected to add


def is_overloaded(worker: WorkerView, costs: CostModel) -> bool:
    return _is_full(worker) or _pace(worker) > costs.inter_token_target(worker.load.rates)


def best_move(
    stream: Stream, source: WorkerView, workers: Iterable[WorkerView], costs: CostModel
) -> WorkerView | None:
    own = (w for w in workers if w.info.role == "decode" and not w.load.is_draining)
    gains = {
        target: _gain(stream, source, target, costs)
        for target in own
        if target is not source
        and target.info.fingerprint == source.info.fingerprint
        and blocks_for(stream.tokens + int(stream.remaining)) <= target.info.blocks_total
        and target.has_room(stream.tokens, stream.choices)
        and (_is_full(source) or _pace(target, stream) < _MARGIN * _pace(source))
    }
    best = max(gains, key=gains.__getitem__, default=None)
    return best if best and gains[best] > 0 else None


def _gain(stream: Stream, source: WorkerView, target: WorkerView, costs: CostModel) -> float:
    """In seconds: what all streams of both workers gain, less the price of the move."""
    unit, limit = costs.targets.ttft, costs.inter_token_target(source.load.rates)

    def strain(worker: WorkerView, sign: int) -> float:
        decodes = worker.expected().decodes + sign * stream.choices
        return decodes * convex(_pace(worker, stream, sign) / limit)

    relief = strain(source, 0) + strain(target, 0) - strain(source, -1) - strain(target, 1)
    # Its room goes to a request that would otherwise wait for some stream to end.
    wait = _is_full(source) * stream.remaining * _pace(source)
    rates = target.load.rates
    copying = rates.seconds_per_read + blocks_for(stream.tokens) * rates.seconds_per_peer_block
    return unit * (relief * stream.remaining / costs.output_tokens - AFFINITY) + wait - copying


def _pace(worker: WorkerView, stream: Stream | None = None, sign: int = 1) -> float:
    load, more = worker.expected(), sign * stream.choices if stream else 0
    context = load.context_tokens + (more * stream.tokens if stream else 0)
    return load.rates.step_seconds(load.decodes + more, context)


def _is_full(worker: WorkerView) -> bool:
    info, load = worker.info, worker.load
    is_tight = load.running >= info.max_running or load.firm_blocks > FULL_POOL * info.blocks_total
    return is_tight and load.waiting > 0
