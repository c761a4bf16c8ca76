"""Divides an `auto` group's workers between prefill and decode, by the work that each has. Pure.

Every router sees the same loads and picks workers in the same order, so several routers agree
without talking. A role is only a label for placement, which makes a wrong guess cheap to undo.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from baton.blocks import BLOCK_TOKENS
from baton.specs import Role
from router.placement.cost import CostModel
from router.placement.view import FULL_POOL, WorkerView

_MEMORY = 2  # TTFT targets, over which the needs are averaged and a backlog should be cleared
_BACKLOG = 4
_DECODE_FILL = 0.95  # the most that decode workers are filled while there are others to take
_HYSTERESIS = 0.2  # of a replica


@dataclass
class RoleBalancer:
    """For one group. A need is a number of workers, each as busy as the targets allow."""

    prefill_need: float = 0.0
    decode_need: float = 0.0
    _prompt_seconds: dict[str, float] = field(default_factory=dict)  # as last reported
    _observed_at: float | None = None
    _settled_at: float = 0.0

    def changes(
        self, workers: list[WorkerView], costs: CostModel, held: float, now: float
    ) -> list[tuple[WorkerView, Role]]:
        """`held` is the compute time of the prompts that the router holds back."""
        self._observe(workers, costs, now)
        replicas = defaultdict(list)  # workers that step together keep the same role
        for worker in sorted(workers, key=lambda worker: worker.id):
            if not worker.load.is_draining:
                replicas[worker.info.lockstep or worker.id].append(worker)
        decodes = [own for own in replicas.values() if own[0].role == "decode"]
        prefills = [own for own in replicas.values() if own[0].role == "prefill"]
        if not replicas:
            return []
        size = sum(map(len, replicas.values())) / len(replicas)
        loads = [worker.load for worker in workers]
        backlog = held + sum(o.rates.work_seconds(o.queued_tokens, o.queued_pairs) for o in loads)
        prefill = self.prefill_need + backlog / (_BACKLOG * costs.targets.ttft)
        wanted = _decoders(len(replicas), len(decodes), prefill / size, self.decode_need / size)
        if decodes and now < self._settled_at:
            wanted = len(decodes)
        elif wanted != len(decodes):
            self._settled_at = now + costs.targets.ttft / 2
        # A new decode worker's streams slow its prompts, so it should have few.
        prefills.sort(key=lambda own: max(worker.load.queued_tokens for worker in own))
        ranked = enumerate(decodes + prefills)
        roles: list[tuple[WorkerView, Role]] = [
            (worker, "decode" if rank < wanted else "prefill")
            for rank, own in ranked
            for worker in own
        ]
        return [(worker, role) for worker, role in roles if worker.role != role]

    def _observe(self, workers: list[WorkerView], costs: CostModel, now: float) -> None:
        totals = {worker.id: worker.load.prompt_seconds for worker in workers}
        spent = sum(total - self._prompt_seconds.get(name, total) for name, total in totals.items())
        seconds = 0 if self._observed_at is None else now - self._observed_at
        self._prompt_seconds, self._observed_at = totals, now
        if seconds > 0:
            gain = -math.expm1(-seconds / (_MEMORY * costs.targets.ttft))
            self.prefill_need += gain * (spent / seconds - self.prefill_need)
            decode = sum(_decode_need(worker, costs) for worker in workers)
            self.decode_need += gain * (decode - self.decode_need)


def _decoders(count: int, current: int, prefill: float, decode: float) -> int:
    """Both roles get what they need, and half of what is left. Streams come first.

    Prompts can wait, or run on decode workers. But a stream has no other place, and once prefill
    has been cut, fewer streams start.
    """
    shared, least = (count + decode - prefill) / 2, decode / _DECODE_FILL
    fewest = max(round(shared - _HYSTERESIS), math.ceil(least))
    most = max(round(shared + _HYSTERESIS), math.ceil(least + _HYSTERESIS))
    return min(max(min(current, most), fewest, 1), count)


def _decode_need(worker: WorkerView, costs: CostModel) -> float:
    """The share of its time that goes to streams, over the share that could if it were full."""
    info, load, rates = worker.info, worker.load, worker.load.rates
    streams, tokens = costs.traffic.streams(load)
    fixed = rates.seconds_per_step
    if not (own := rates.step_seconds(streams, tokens) - fixed):
        return 0
    blocks = min(tokens / BLOCK_TOKENS, load.non_preemptible_blocks)
    fill = max(streams / info.max_running, blocks / (FULL_POOL * info.blocks_total))
    most = own / fill
    if (slack := costs.inter_token_target(rates) * load.draft_speedup - fixed) > 0:
        most = min(most, slack)
    return own / (fixed + own) * (fixed + most) / most
