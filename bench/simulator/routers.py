"""The routers of a simulated cluster without faults: Baton's dispatcher, or a peer's formula.

Their links take no time, which saves most of the simulation's events.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from baton.messages import Accepted, Frame, Refused, Submit, Tokens
from baton.specs import Failover
from bench.simulator.clock import Clock
from bench.simulator.jobs import ROOT, Job, simulated_output
from bench.simulator.peers import Baseline, Target
from bench.simulator.profiles import Profile
from bench.simulator.worker import FINGERPRINT, Worker
from router.chat.replies.output_processor import OutputProcessor
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import ModelRouting, RequestState
from router.dispatch.token_log import TokenLog
from router.placement.cost import CostModel
from router.placement.plans import PlacementRequest
from router.placement.traffic import TICK_SECONDS
from router.placement.view import WorkerView

OnEnd = Callable[[str, Target | None], None]  # takes a request, and what it was refused for

_GROUPS = frozenset({"prefill", "decode", "auto"})
_MAX_WAITING = 1 << 20


@dataclass(eq=False)
class Link:
    worker: Worker
    view: WorkerView
    receive: Callable[[WorkerView, Frame], None]

    def send(self, message: Frame) -> None:
        self.receive(self.view, message)


class _Router(ABC):
    def __init__(self, profile: Profile, clock: Clock, on_end: OnEnd) -> None:
        self._profile, self._clock, self._on_end = profile, clock, on_end
        self.links: dict[str, Link] = {}

    def connect(self, worker: Worker) -> Link:
        link = self.links[worker.info.peer.id] = Link(
            worker, WorkerView(worker.info), self._receive
        )
        return link

    def _submit(self, name: str, job: Job) -> Submit:
        output = simulated_output(job.output_tokens, self._profile.grain)
        submit = Submit(
            request=name, tokens=job.tokens, root=ROOT, hashes=job.hashes, max_tokens=output
        )
        submit.sessions = {job.session.encode(): self._clock.now} if job.session else {}
        return submit

    @abstractmethod
    def _receive(self, view: WorkerView, frame: Frame) -> None: ...


class FormulaRouter(_Router):
    """Keeps the same index as Baton's router, and sends each request once."""

    def __init__(self, formula: Baseline, profile: Profile, clock: Clock, on_end: OnEnd) -> None:
        super().__init__(profile, clock, on_end)
        self._formula = formula

    def begin(self, name: str, job: Job) -> None:
        request = PlacementRequest(len(job.tokens), {FINGERPRINT: job.hashes})
        placement = self._formula.place(request, [link.view for link in self.links.values()])
        if isinstance(placement, str):
            self._on_end(name, placement)
            return
        for view, command in placement.commands(self._submit(name, job)):
            self.links[view.id].worker.handle(self.links[view.id], command)

    def _receive(self, view: WorkerView, frame: Frame) -> None:
        view.update_load(frame.load, self._clock.now)
        if frame.events:
            view.apply_events(frame.events)
        for notice in frame.notices:
            if isinstance(notice, Accepted | Refused):
                view.answered(notice.request)
            elif isinstance(notice, Tokens) and notice.finish:
                self._on_end(notice.request, None)


class BatonRouter(_Router):
    def __init__(self, costs: CostModel, profile: Profile, clock: Clock, on_end: OnEnd) -> None:
        super().__init__(profile, clock, on_end)
        self._routing = ModelRouting("", "", costs, Failover(), _MAX_WAITING)
        self.dispatcher = Dispatcher("router", [self._routing])
        self._jobs: dict[str, Job] = {}
        self._will_flush = False
        clock.after(0, self._tick)

    def begin(self, name: str, job: Job) -> None:
        submit, self._jobs[name] = self._submit(name, job), job
        sessions = (each.encode() for each in (job.session, job.parent) if each)
        state = RequestState(
            submit=submit,
            log=TokenLog(submit, [OutputProcessor(lambda _: b"")]),
            routing=self._routing,
            account="",
            groups=_GROUPS,
            hashes={FINGERPRINT: job.hashes},
            calls_tool=job.calls_tool,
            home=self.dispatcher.sessions.home(*sessions),
        )
        self.dispatcher.start(state, self._clock.now)
        self._flush()

    def _tick(self) -> None:
        self._clock.after(TICK_SECONDS, self._tick)
        self.dispatcher.tick(self._clock.now)
        self._flush()

    def _receive(self, view: WorkerView, frame: Frame) -> None:
        self.dispatcher.receive(view, frame, self._clock.now)
        if frame.notices and not self._will_flush:  # later, since the worker is in mid-call
            self._will_flush = True
            self._clock.after(0, self._flush)

    def _flush(self) -> None:
        self._will_flush = False
        commands, changed = self.dispatcher.take()
        for worker, command in commands:
            self.links[worker].worker.handle(self.links[worker], command)
        for name in changed:
            if (state := self.dispatcher.requests.get(name)) and state.log.ended:
                self.dispatcher.close(name)
                job = self._jobs.pop(name)
                if not state.log.error:
                    self._routing.costs.traffic.finished(job.output_tokens)
                self._on_end(name, "ttft" if state.log.error else None)
