"""A simulated cluster whose routers have the real dispatcher, and whose workers come and go."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from baton.messages import Frame, Resync, Submit
from baton.specs import Failover, Role
from bench.simulator.exchange import Site
from bench.simulator.network import End, Process
from bench.simulator.runners import Runner
from bench.simulator.worker import Worker
from router.chat.replies.output_processor import OutputProcessor
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import ModelRouting, RequestState
from router.dispatch.token_log import TokenLog
from router.placement.cost import CostModel
from router.placement.traffic import TICK_SECONDS
from router.placement.view import WorkerView

_GROUPS = frozenset({"prefill", "decode"})
_RELIST_SECONDS = 5  # until a worker that a router has dropped is in the directory again


class World:
    def __init__(self, site: Site, make_runner: Callable[[], Runner]) -> None:
        self.site, self.clock = site, site.network.clock
        self.workers: list[Worker] = []  # including dead ones
        self.draining: set[Worker] = set()
        self._make_runner, self._numbers = make_runner, count()

    def alive(self, role: Role | None = None) -> list[Worker]:
        return [w for w in self.workers if role in (None, w.info.role) and not w.process.is_dead]

    def start(self, role: Role) -> Worker:
        worker = Worker(f"{role}-{next(self._numbers)}", role, self.site, self._make_runner())
        self.workers.append(worker)
        return worker

    def drain(self, worker: Worker) -> None:
        """A drain has no deadline here, so that one which never ends is detected."""
        self.draining.add(worker)
        worker.process.run(worker.commands.drain, ())


class SimulatedRouter:
    """The simulator's counterpart of `Fleet`. `on_end` is called for each request that ends."""

    def __init__(self, name: str, world: World, on_end: Callable[[RequestState], None]) -> None:
        self._world, self._clock, self._on_end = world, world.clock, on_end
        most = world.site.profile.max_running + world.site.max_queued
        self.routing = ModelRouting("", "", CostModel(world.site.profile.targets), Failover(), most)
        self.process, self.dispatcher = Process(name, world.clock), Dispatcher(name, [self.routing])
        self._links: dict[str, End] = {}
        self._unlisted: dict[str, float] = {}  # when each lost worker may be dialled again
        self._tick()

    def new_request(
        self, submit: Submit, processors: list[OutputProcessor], **fields: Any
    ) -> RequestState:
        log = TokenLog(submit, processors)
        return RequestState(
            submit=submit, log=log, routing=self.routing, account="", groups=_GROUPS, **fields
        )

    def begin(self, state: RequestState) -> None:
        self.dispatcher.start(state, self._clock.now)
        self._flush()

    def hang_up(self, request: str) -> None:
        if state := self.dispatcher.requests.get(request):
            self.dispatcher.close(request)
            self._on_end(state)
            self._flush()

    def _tick(self) -> None:
        self.process.after(TICK_SECONDS, self._tick)
        for silent in self.dispatcher.tick(self._clock.now):
            self._links[silent].close()
        self._flush()
        for worker in self._world.alive():
            name = worker.process.name
            if name not in self._links and self._unlisted.get(name, 0) <= self._clock.now:
                self._dial(worker)

    def _dial(self, worker: Worker) -> None:
        view = WorkerView(worker.info)
        ours, theirs = self._world.site.network.connect(self.process, worker.process)
        ours.on_message, ours.on_close = partial(self._on_frame, view), partial(self._lose, view)
        theirs.on_message = partial(worker.handle, theirs)
        theirs.on_close = partial(worker.leave, theirs)
        self._links[view.id] = ours
        ours.send(Resync())

    def _on_frame(self, view: WorkerView, frame: Frame) -> None:
        self.dispatcher.receive(view, frame, self._clock.now)
        self._flush()

    def _lose(self, view: WorkerView) -> None:
        del self._links[view.id]
        self._unlisted[view.id] = self._clock.now + _RELIST_SECONDS
        self.dispatcher.lose(view, self._clock.now)
        self._flush()

    def _flush(self) -> None:
        commands, changed = self.dispatcher.take()
        for worker, command in commands:
            if link := self._links.get(worker):
                link.send(command)
        for request in changed:
            if (state := self.dispatcher.requests.get(request)) and state.log.ended:
                self.hang_up(request)
