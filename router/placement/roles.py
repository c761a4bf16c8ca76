"""Divides an `auto` group's workers between prefill and decode, by the work that each has. Pure.

Every router sees the same loads and picks workers in the same order, so several routers agree
without talking. A role is only a label for placement, which makes a wrong guess cheap to undo.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.blocks import BLOCK_TOKENS
from baton.messages import Load
from baton.pauses import PauseBound
from baton.specs import Role
from router.placement.cost import CostModel
from router.placement.view import FULL_POOL, WorkerView

# These two are in TTFT targets.
_HORIZON = 4  # over which the needs are averaged, and a backlog of prompts should be cleared
_SETTLE = 0.5  # after a change, before the next
_FULL = 0.85  # of the decode workers
# At a set ITL target, a request may wait for a whole reply. That matters where few streams fit.
_SPARE_STREAMS = 3
_LOCAL_NEED = 0.5  # of a replica: so little prefill needs no worker of its own
_IDLE_NEED = 0.04  # of the group, added to both needs, so that a light load moves no worker
_TIGHT = 1.25  # idle steps, in the ITL target
_HYSTERESIS = 0.2  # of a replica


class Backlog(NamedTuple):
    """The requests that the router holds back."""

    prompts: int = 0  # that wait for others to be computed
    prompt_seconds: float = 0.0
    streams: int = 0  # that wait for others to end


@dataclass
class RoleBalancer:
    """For one group. A need is a number of workers, each as busy as the targets allow."""

    prefill_need: float = 0.0
    decode_need: float = 0.0
    _stream_share: float = 0.0  # of a worker, that one stream fills
    _prompt_seconds: dict[str, float] = field(default_factory=dict)  # as last reported
    _observed_at: float | None = None
    _decoders: int = -1  # replicas, as last seen
    _changed_at: float = -math.inf

    def changes(
        self, workers: list[WorkerView], costs: CostModel, held: Backlog, now: float
    ) -> list[tuple[WorkerView, Role]]:
        self._observe(workers, costs, now)
        replicas = defaultdict(list)  # workers that step together keep the same role
        for worker in sorted(workers, key=lambda worker: worker.id):
            if not worker.load.is_draining:
                replicas[worker.info.lockstep or worker.id].append(worker)
        if not replicas:
            return []
        decodes = [own for own in replicas.values() if own[0].role == "decode"]
        prefills = [own for own in replicas.values() if own[0].role == "prefill"]
        wanted = len(decodes)
        if self._decoders >= 0 and wanted != self._decoders:  # whichever router has changed it
            self._changed_at = now
        self._decoders = wanted
        if not decodes or now - self._changed_at >= _SETTLE * costs.targets.ttft:
            size = sum(map(len, replicas.values())) / len(replicas)
            wanted = self._wanted(workers, len(replicas), size, costs, held)
        # A new decode worker's streams slow its prompts, so it should have few.
        prefills.sort(key=lambda own: max(worker.load.queued_tokens for worker in own))
        roles: list[tuple[WorkerView, Role]] = [
            (worker, "decode" if rank < wanted else "prefill")
            for rank, own in enumerate(decodes + prefills)
            for worker in own
        ]
        return [(worker, role) for worker, role in roles if worker.role != role]

    def _wanted(
        self, workers: list[WorkerView], count: int, size: float, costs: CostModel, held: Backlog
    ) -> int:
        """How many of `count` replicas, each of `size` workers, should decode.

        Near saturation, the best split lies between two numbers. It then alternates between them,
        as requests pile up on one side and then on the other.
        """
        loads, current = [worker.load for worker in workers], self._decoders
        queued = sum(map(_spreadable_seconds, loads)) + held.prompt_seconds
        prefill = self.prefill_need + queued / (_HORIZON * costs.targets.ttft)
        spare = _SPARE_STREAMS if costs.targets.inter_token else 0
        decode = self.decode_need + spare * self._stream_share
        wanted = _in_proportion(count, current, prefill / size, decode / size)

        # The remaining decode workers must have room for all streams, and for pending requests.
        filled = sum(_fill(worker, costs) for worker in workers) / size
        decodes = (worker for worker in workers if worker.role == "decode")
        pools = sum(w.load.non_preemptible_blocks / w.info.blocks_total for w in decodes) / size
        wanted = max(wanted, min(math.ceil(max(filled, pools) / _FULL), current), 1)

        queues = [load.queue for load in loads if load.queue]
        unstarted = held.streams + sum(len(own.ready) + len(own.late_ready) for own in queues)
        can_spare = self.prefill_need / size < max(count - current - 1, _LOCAL_NEED)
        # A few requests wait by chance, and many if pending ones fill the pools. So waiting ones
        # count only while streams nearly fill the workers.
        is_nearly_full = filled > _FULL * current
        if filled > current or (is_nearly_full and (can_spare or unstarted > 2 * current)):
            wanted = max(wanted, current + 1)
        return min(wanted, max(count - _needs_prefill_worker(loads, costs), 1))

    def _observe(self, workers: list[WorkerView], costs: CostModel, now: float) -> None:
        totals = {worker.id: worker.load.prompt_seconds for worker in workers}
        before, seconds = self._prompt_seconds, now - (self._observed_at or now)
        self._prompt_seconds, self._observed_at = totals, now
        if seconds > 0:
            busy = [(total - before.get(name, total)) / seconds for name, total in totals.items()]
            needs = (_decode_need(worker, costs) for worker in workers)
            decode = sum(need * max(1 - share, 0) for need, share in zip(needs, busy, strict=True))
            gain = -math.expm1(-seconds / (_HORIZON * costs.targets.ttft))
            self.prefill_need += gain * (sum(busy) - self.prefill_need)
            self.decode_need += gain * (decode - self.decode_need)
            if streams := sum(worker.load.streams[0] for worker in workers):
                share = min(sum(_fill(worker, costs) for worker in workers) / streams, 1)
                self._stream_share += gain * (share - self._stream_share)


def _in_proportion(count: int, current: int, prefill: float, decode: float) -> int:
    """The number of decode replicas that gives both roles the same share of spare time."""
    idle = _IDLE_NEED * count
    shared = count * (decode + idle) / (decode + prefill + 2 * idle)
    return min(max(current, round(shared - _HYSTERESIS)), round(shared + _HYSTERESIS))


def _needs_prefill_worker(loads: list[Load], costs: CostModel) -> bool:
    """Whether a set ITL target is so tight that prompts would crawl beside streams."""
    rates = min((load.rates for load in loads), key=lambda each: each.seconds_per_step)
    speedup = max(load.draft_speedup for load in loads)
    ceiling = PauseBound(costs.targets.inter_token).ceiling(rates, speedup)
    return ceiling < _TIGHT * rates.seconds_per_step


def _spreadable_seconds(load: Load) -> float:
    """Of a worker's queue. More workers cannot help with the one prompt that it is computing."""
    others = max(load.queued_prompts - 1, 0) / max(load.queued_prompts, 1)
    return others * load.rates.work_seconds(load.queued_tokens, load.queued_pairs)


def _fill(worker: WorkerView, costs: CostModel) -> float:
    """The largest share that streams take of its batch slots, its pool, and a step's slack."""
    info, load, rates = worker.info, worker.load, worker.load.rates
    streams, tokens = load.streams
    blocks = min(tokens / BLOCK_TOKENS, load.non_preemptible_blocks)  # they may share some
    slack = costs.inter_token_target(rates) * load.draft_speedup - rates.seconds_per_step
    slack -= rates.seconds_between_steps
    own = rates.step_seconds(streams, tokens) - rates.seconds_per_step
    memory = blocks / (FULL_POOL * info.blocks_total)
    return max(streams / info.max_running, memory, own / slack if slack > 0 else 0)


def _decode_need(worker: WorkerView, costs: CostModel) -> float:
    """The share of a step that goes to streams, over the share that would if it were full.

    Unlike the fill, this follows the tokens generated, however many workers they are spread over.
    """
    rates = worker.load.rates
    step = rates.step_seconds(*worker.load.streams)
    fill, own = _fill(worker, costs), step - rates.seconds_per_step
    return (fill * rates.seconds_per_step + own) / step if step else 0
