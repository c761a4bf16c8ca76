"""Follows warm-ups: background prefills of the start of a chat's next turn. Pure.

A warm-up is no request. It is never placed again, billed, or counted as demand for workers.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS
from baton.hashing import PROMISE_STRIDE
from baton.messages import Abort, Frame, Prefilled, Refused, Submit
from router.dispatch.counters import WarmUpOutcome
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import ModelRouting, RequestState
from router.placement.headroom import interactive_share
from router.placement.prefix import PrefixMatcher
from router.placement.view import WorkerView

_MIN_BLOCKS = PROMISE_STRIDE  # fewer would hardly shorten the next turn's first step
_BUSY_SHARE = 0.8
_SLOTS_EACH = 4  # a worker gets one warm-up at a time for this many of its batch slots
_MAX_SECONDS = 300


@dataclass
class _WarmUp:
    routing: ModelRouting
    worker: WorkerView
    submit: Submit
    began: float
    own: int  # the index of a block that the worker lacked, and so other chats are unlikely to have


class WarmUps:
    """Its commands go through the dispatcher's outbox."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._running: dict[str, _WarmUp] = {}

    def has_time(self, worker: WorkerView) -> bool:
        """Whether the worker would be given a warm-up now."""
        own = sum(each.worker is worker for each in self._running.values())
        return own * _SLOTS_EACH < worker.info.max_running and not self._is_busy(worker)

    def start(self, routing: ModelRouting, worker: WorkerView, submit: Submit, now: float) -> None:
        """Does nothing if the worker already has nearly all of the blocks."""
        hashes = submit.hashes
        cached = PrefixMatcher(hashes, len(hashes)).match(worker.cached["device"])
        first = worker.usable(hashes, cached)
        if len(hashes) - first < _MIN_BLOCKS:
            return
        own = min(cached, len(hashes) - 1)
        warm_up = _WarmUp(routing, worker, submit, now, own)
        if self._is_overtaken(warm_up):
            routing.counters.count_warm_up("overtaken")
        elif not (self.has_time(worker) and worker.has_room(len(hashes) * BLOCK_TOKENS, 1)):
            routing.counters.count_warm_up("dropped")
        else:
            submit = replace(submit, found_blocks=first)
            self._running[submit.request] = warm_up
            worker.sent(submit)
            self._dispatcher.send(worker.id, submit)

    def yield_to(self, state: RequestState) -> None:
        """Stops any warm-up whose next turn this request is. Its blocks so far stay cached."""
        for name, each in list(self._running.items()):
            hashes = state.hashes.get(each.worker.info.fingerprint, [])
            if hashes[each.own : each.own + 1] == [each.submit.hashes[each.own]]:
                self._abort(name, "overtaken")

    def receive(self, frame: Frame, now: float) -> None:
        for notice in frame.notices if self._running else ():
            if isinstance(notice, Prefilled | Refused) and notice.request in self._running:
                outcome: WarmUpOutcome = "completed" if isinstance(notice, Prefilled) else "dropped"
                warm_up = self._running.pop(notice.request)
                warm_up.routing.counters.count_warm_up(outcome)
                if outcome == "completed":  # until now it needed the old blocks and checkpoints
                    self._dispatcher.keeping.rewrite(warm_up.submit, warm_up.worker.id, now)

    def tick(self, now: float) -> None:
        for name, each in list(self._running.items()):
            worker = each.worker
            # A worker that is short of memory drops a prefill-only request without a notice.
            has_ended = not (worker.load.background or name in worker.unanswered)
            if self._is_overtaken(each):
                self._abort(name, "overtaken")
            elif has_ended or self._is_busy(worker) or now - each.began > _MAX_SECONDS:
                self._abort(name, "dropped")

    def _is_busy(self, worker: WorkerView) -> bool:
        is_lost = self._dispatcher.workers.get(worker.id) is not worker
        return is_lost or worker.load.is_draining or interactive_share(worker) > _BUSY_SHARE

    def _is_overtaken(self, warm_up: _WarmUp) -> bool:
        """Whether a request has computed its blocks, or soon will. It may be another router's."""
        hashes = warm_up.submit.hashes[-PROMISE_STRIDE:]  # a worker would promise one of these
        for worker in self._dispatcher.workers.values():
            held = worker.checkpoints if worker.info.state_bytes else worker.cached
            if hashes[-1] in held["device"] or any(each in worker.promised for each in hashes):
                return True
        return False

    def _abort(self, name: str, outcome: WarmUpOutcome) -> None:
        warm_up = self._running.pop(name)
        self._dispatcher.send(warm_up.worker.id, Abort(name))
        warm_up.routing.counters.count_warm_up(outcome)
