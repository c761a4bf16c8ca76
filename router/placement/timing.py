"""Predicts how long a request would wait on a worker, and when its prompt would be computed."""

import math

from msgspec import Struct

from baton.blocks import BLOCK_TOKENS, blocks_for
from baton.deadlines import OVERDUE_SHARE, Deadline, QueuedPrompt
from baton.hashing import reusable_blocks, root_hash
from baton.pauses import PauseBound
from baton.specs import Targets
from router.placement.candidates import Candidate, Turn
from router.placement.plans import PlacementRequest, PrefixSource
from router.placement.traffic import TICK_SECONDS, Traffic

# Of N streams that fit, late requests leave this many times the root of N free, since that is how
# the number of streams varies by chance. They may always take two thirds.
_RESERVE, _MOST_RESERVED = 1.5, 1 / 3
_GROWTH = 1.05  # contexts grow before a new stream starts, so one that only just fits would wait


class Prefill(Struct):
    """What it takes for one worker to compute the prompt, in seconds."""

    worker: Candidate
    prefix: PrefixSource
    turn: Turn
    work: float  # the compute time alone
    steps: float  # the rest of its steps' time
    wait: float  # for KV space or a batch slot

    @property
    def done(self) -> float:
        """From now until the prompt is computed."""
        return self.wait + max(self.turn.wait, self.prefix.seconds) + self.work + self.steps


class Timing:
    """For one request, among workers with the same fingerprint as `like`."""

    def __init__(
        self,
        request: PlacementRequest,
        deadline: Deadline | None,
        like: Candidate,
        targets: Targets,
        traffic: Traffic,
        now: float,
    ) -> None:
        self._request, self._deadline, self._traffic, self._now = request, deadline, traffic, now
        self._owner = root_hash(like.view.info.fingerprint, request.account)
        self._bound = PauseBound(targets.inter_token)
        # A queue this long keeps a worker busy until the router has looked again.
        self._enough = max(targets.ttft, 4 * TICK_SECONDS)
        self.blocks, self.itl_target = blocks_for(request.tokens), self._bound.target(like.rates)
        self.reusable = reusable_blocks(request.tokens, bool(like.view.info.state_bytes))

    def prefill(self, worker: Candidate, prefix: PrefixSource, *, is_remote: bool) -> Prefill:
        end = self.reusable * BLOCK_TOKENS if is_remote else self._request.tokens
        start, deadline = min(prefix.blocks * BLOCK_TOKENS, end), self._deadline
        limits = self.itl_target, self.ceiling(worker) if deadline else math.inf
        work, steps = worker.prefill_seconds(start, end, *limits)
        turn = Turn(worker.queue_seconds(*limits))
        if deadline and worker.queue and end - start > BLOCK_TOKENS:
            stretch, limit = turn.wait / worker.queue, deadline.limit
            limit -= self.handover(worker) if is_remote else 0
            own = QueuedPrompt((work + steps) / stretch, deadline.due, limit, self._owner)
            turn = worker.turn(own, stretch, self._now)
        elif deadline and worker.load.queue:  # a last block goes first
            turn = Turn(0)
        if deadline and turn.wait + work + steps > deadline.limit and limits[1] < math.inf:
            # Once it is late, new streams must leave it a share of the steps' slack.
            ceiling = worker.step + OVERDUE_SHARE * (limits[1] - worker.rates.seconds_per_step)
            if ceiling > limits[1] and worker.replica_decodes:
                work, steps = worker.prefill_seconds(start, end, self.itl_target, ceiling)
                turn = Turn(worker.queue_seconds(self.itl_target, ceiling), is_late=True)
        return Prefill(worker, prefix, turn, work, steps, self.wait_for_room(worker, turn.is_late))

    def is_late(self, prefill: Prefill, ttft: float) -> bool:
        return bool(self._deadline and (prefill.turn.is_late or ttft > self._deadline.limit))

    def excess(
        self, prefill: Prefill, is_late: bool, decode: Candidate, for_streams: float = 0
    ) -> float:
        """How much longer the workers' queues are than they need be, as a ratio."""
        queue, enough = prefill.worker.load.queue, self._enough
        wait = max(prefill.turn.wait, prefill.prefix.seconds)
        # A full worker gets one request to keep ready, or its next slot would idle until a tick.
        full = (
            worker
            for worker in (prefill.worker, decode)
            if worker.load.waiting or worker.view.unanswered
        )
        room = max([for_streams, *(self.wait_for_room(worker, is_late) for worker in full)])
        if is_late:
            return max(wait / 2, 4 * (queue.late_seconds if queue else 0), 4 * room) / enough
        seconds, queued = prefill.work + prefill.steps, prefill.worker.queue
        if self._deadline and seconds > enough and 2 * (queued + seconds) < self._deadline.limit:
            wait = max(wait, queued)  # it has no need to pass another long prompt
        # A prompt may push longer ones past their deadlines, and they then keep their blocks. So
        # the more late work a worker has, the shorter a new prompt must be.
        late = queue.late_seconds - queue.longest_late if queue else 0
        relative = seconds / self._traffic.work if self._traffic.work else 1  # to the mean prompt
        return max(wait, 2 * room, late * relative) / enough

    def handover(self, worker: Candidate) -> float:
        """After the prompt's last chunk: its transfer, a step in flight, and the first token's."""
        rates = worker.rates
        transfer = self._last_chunk(worker, self.reusable) * rates.seconds_per_peer_block
        return rates.seconds_per_read + transfer + 2 * self.itl_target

    def transfer_done(self, remote: Prefill, decode: Candidate) -> float:
        """Blocks are transferred as they are computed, so only the last chunk adds to prefill."""
        moved, rates = decode.moved_blocks(self.reusable, decode.blocks), decode.rates
        last = self._last_chunk(remote.worker, moved)
        return rates.seconds_per_read + max(
            remote.done + last * rates.seconds_per_peer_block, moved * rates.seconds_per_peer_block
        )

    def reply_seconds(self, worker: Candidate) -> float:
        return self._traffic.output_tokens * worker.step / worker.load.draft_speedup

    def wait_for_room(self, worker: Candidate, is_late: bool) -> float:
        """A full worker admits a request only when a running one ends, and late requests last."""
        info, load = worker.view.info, worker.load
        has_room = self.blocks - worker.in_pool <= worker.free_blocks
        passed = load.queue.late_waiting if load.queue and self._deadline and not is_late else 0
        present, slots = load.running + load.waiting - passed, max(load.running, 1)
        if has_room and present < info.max_running:
            return 0.0
        if has_room:  # a burst has not been scheduled yet, so estimate how many requests will fit
            each = blocks_for(max(load.context_tokens, load.queued_tokens, 1)) / present
            slots = max(slots, min(info.max_running, int(info.blocks_total / each)))
        rounds = (max(present - slots, 0) + 1) / slots
        # A request has its blocks from before its prompt is computed.
        stay = self._traffic.lead * (not has_room) + self.reply_seconds(worker)
        return rounds * (stay if load.decodes else worker.queue)

    def wait_for_streams(self, worker: Candidate, added: float, is_late: bool) -> float:
        """Until enough streams have ended for a step to have `added` seconds more to spare."""
        ceiling = self.ceiling(worker)
        if not (self._deadline and worker.replica_decodes and ceiling < math.inf):
            return 0.0
        load, rates, step = worker.load, worker.rates, worker.step
        slack, running = ceiling - rates.seconds_per_step, rates.step_seconds(*load.streams)
        if added > slack and running > ceiling:  # it would miss its target, as they do
            return 0.0
        if queue := load.queue:
            step = max(step, running + sum(queue.ready) + is_late * sum(queue.late_ready))
            if queue.longest_late > rates.seconds_per_step:
                ceiling -= OVERDUE_SHARE * slack  # left for that prompt
        if (over := step + _GROWTH * added - ceiling) <= 0:
            return 0.0
        share = max(over / slack, 1 / max(load.streams[0], 1))
        return share * self.reply_seconds(worker)

    def packing(self, worker: Candidate, added: float) -> float:
        """The free share of a step's slack, times the share that this stream would take.

        As a cost, it packs large streams onto few workers, which keeps room for a longer context.
        """
        if (ceiling := self.ceiling(worker)) == math.inf:
            return 0.0
        slack, free = ceiling - worker.rates.seconds_per_step, ceiling - worker.step
        if added > slack and free < 0:  # it misses its target anywhere, and here harms no other
            return 0.0
        return min(added / slack, 1) * (free / slack if _GROWTH * added <= free else 1)

    def is_crowded(self, decodes: list[Candidate]) -> bool:
        """Whether a set ITL target leaves room for so few streams that a late one should wait."""
        free = total = 0.0
        for worker in decodes:
            rates, ceiling = worker.rates, self.ceiling(worker)
            each = rates.step_seconds(1, self._traffic.tokens) - rates.seconds_per_step
            if ceiling == math.inf or not each:
                return False
            free += max(ceiling - worker.own_step, 0) // each
            total += (ceiling - rates.seconds_per_step) // each
        return free < int(min(_RESERVE * math.sqrt(total), _MOST_RESERVED * total))

    def ceiling(self, worker: Candidate) -> float:
        return self._bound.ceiling(worker.rates, worker.load.draft_speedup)

    def _last_chunk(self, worker: Candidate, blocks: int) -> int:
        info = worker.view.info
        return min(blocks, info.step_tokens // BLOCK_TOKENS + info.state_blocks)
