"""Records what workers do, real or simulated: each arrival, step and KV transfer.

Real workers' times are on the monotonic clock, which all processes of a machine share.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

from msgspec import Struct

from baton.messages import Command, Fetched, Submit
from engine.scheduler.batch import Plan
from engine.scheduler.calibration import Work
from engine.scheduler.plan import StepOutput
from engine.worker.commands import CommandHandler
from engine.worker.core import EngineCore
from router.dispatch.token_log import request_of


class Chunk(NamedTuple):
    """The positions of one prompt that a step has computed."""

    request: str
    start: int
    end: int


class Arrival(Struct, tag=True):
    worker: str
    request: str
    time: float


class Step(Struct, tag=True):
    worker: str
    began: float
    ended: float
    work: Work
    chunks: list[Chunk]
    decodes: list[str]  # their requests

    @property
    def seconds(self) -> float:
        return self.ended - self.began


class Transfer(Struct, tag=True):
    worker: str  # the reader
    notice: Fetched


Event = Arrival | Step | Transfer


@contextmanager
def tracing(record: Callable[[Event], None]) -> Iterator[None]:
    """Passes the events of all this process's workers to `record`. Steps must not overlap."""
    handle, dispatch, commit = CommandHandler.handle, EngineCore.dispatch, EngineCore.commit
    began: dict[EngineCore, float] = {}

    def traced_handle(handler: CommandHandler, router: Any, command: Command) -> None:
        if isinstance(command, Submit):
            core = handler._core
            record(Arrival(_name(core), request_of(command.request), core.now()))
        handle(handler, router, command)

    def traced_dispatch(core: EngineCore, plan: Plan, now: float) -> None:
        if core not in began:
            _trace_transfers(core, record)
        began[core] = now
        dispatch(core, plan, now)

    def traced_commit(core: EngineCore, output: StepOutput) -> None:
        plan, chunks, decodes = core.scheduler.in_flight[0], [], []
        for span, (sequence, _) in zip(plan.spans, plan.owners, strict=True):
            request = request_of(sequence.submit.request)
            if len(span.tokens) == 1 and sequence.num_generated:
                decodes.append(request)
            else:
                chunks.append(Chunk(request, span.start, span.start + len(span.tokens)))
        record(Step(_name(core), began[core], core.now(), plan.work, chunks, decodes))
        commit(core, output)

    with (
        patch.object(CommandHandler, "handle", traced_handle),
        patch.multiple(EngineCore, dispatch=traced_dispatch, commit=traced_commit),
    ):
        yield


def _trace_transfers(core: EngineCore, record: Callable[[Event], None]) -> None:
    end_fetch = core.scheduler.end_fetch

    def traced(request: str, summary: Fetched | None = None) -> None:
        if summary:
            record(Transfer(_name(core), summary))
        end_fetch(request, summary)

    core.scheduler.end_fetch = traced  # type: ignore[method-assign]


def _name(core: Any) -> str:
    return core.info.peer.id if hasattr(core, "info") else core._name
