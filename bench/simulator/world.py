"""A simulated cluster whose routers have the real dispatcher, and whose workers come and go."""

from collections.abc import Callable
from functools import partial
from itertools import count

from baton.messages import Frame, Resync
from baton.specs import Failover, Role
from bench.simulator.network import End, Process
from bench.simulator.runners import Runner
from bench.simulator.worker import Site, Worker
from router.dispatch.dispatcher import TICK_SECONDS, Dispatcher
from router.dispatch.request_state import ModelRouting, RequestState
from router.placement.cost import CostModel
from router.placement.view import WorkerView

GROUPS = frozenset({"prefill", "decode"})
_RELIST_SECONDS = 5  # until a worker that a router has given up is in the directory again


class World:
    def __init__(self, site: Site, make_runner: Callable[[], Runner]) -> None:
        self.site, self.clock = site, site.network.clock
        self.workers: list[Worker] = []  # the dead too
        self.draining: set[Worker] = set()
        self._make_runner, self._numbers = make_runner, count()

    def alive(self, role: Role | None = None) -> list[Worker]:
        return [w for w in self.workers if role in (None, w.info.role) and not w.process.is_dead]

    def start(self, role: Role) -> Worker:
        worker = Worker(f"{role}-{next(self._numbers)}", role, self.site, self._make_runner())
        self.workers.append(worker)
        return worker

    def drain(self, worker: Worker) -> None:
        """It has no deadline here, so that a drain that never ends shows."""
        self.draining.add(worker)
        worker.process.run(worker.commands.drain, ())


class SimulatedRouter:
    """As `router.fleet.fleet.Fleet`. `on_end` is called for each request that ends."""

    def __init__(self, name: str, world: World, on_end: Callable[[RequestState], None]) -> None:
        self._world, self._clock, self._on_end = world, world.clock, on_end
        self.process, self.dispatcher = Process(name, world.clock), Dispatcher(name)
        most = world.site.profile.max_running + world.site.max_queued
        self.rules = ModelRouting("", "", CostModel(world.site.profile.targets), Failover(), most)
        self.dispatcher.rules[""] = self.rules
        self._links: dict[str, End] = {}
        self._unlisted: dict[str, float] = {}  # and until when
        self._tick()

    def begin(self, ticket: RequestState) -> None:
        self.dispatcher.start(ticket, self._clock.now)
        self._flush()

    def hang_up(self, request: str) -> None:
        if ticket := self.dispatcher.tickets.get(request):
            self.dispatcher.close(request)
            self._on_end(ticket)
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
        ours.on_message, ours.on_close = partial(self._hear, view), partial(self._lose, view)
        theirs.on_message = partial(worker.handle, theirs)
        theirs.on_close = partial(worker.leave, theirs)
        self._links[view.id] = ours
        ours.send(Resync())

    def _hear(self, view: WorkerView, frame: Frame) -> None:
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
            if (ticket := self.dispatcher.tickets.get(request)) and ticket.lifecycle.ended:
                self.hang_up(request)
