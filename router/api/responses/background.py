"""Accepts a background response, and runs it from its stored steps on the router that claims it."""

import asyncio
import secrets
import time
import zlib
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import count

import msgspec
from msgspec import Struct

from baton.messages import Logprobs, Tokens
from router.accounts.usage import Entry, entry_for
from router.api.http.parsing import parse
from router.api.http.types import Json
from router.api.responses.bodies import ResponsesBody
from router.api.responses.conversation import Loader, ReadRequest, parse_items
from router.api.responses.replies import ResponseObject, ResponseReply, output_changes, past_items
from router.api.responses.truncation import fitted
from router.chat.replies.output_processor import random_id
from router.dispatch.request_state import RequestState
from router.errors import Problem, RequestError
from router.fleet.generation import Generation
from router.memory import Reservation
from router.model import Model
from router.request import Chat, Request
from router.responses.endings import Ending
from router.responses.records import NO_ITEMS, not_found
from router.responses.runner import TRANSIENT, Lease
from router.responses.runs import OPENING_STEPS, Lane, Progress, Step, read_job, read_run
from router.service import Service
from router.telemetry.record import Record


class _Job(Struct):
    """What the request's headers and chance have decided, and its body without `input`."""

    created_at: int
    seed: int
    session: str | None
    parent_session: str | None
    keeps_reasoning: bool | None
    settings: bytes


class _Tokens(Struct, array_like=True):
    """A step's output. `digest` shows whether it causes the same events when it is replayed."""

    tokens: list[int]
    logprobs: list[Logprobs]
    digest: int


async def submit(
    service: Service, model: Model, read: ReadRequest, record: Record
) -> ResponseObject:
    """Returns once the response is on disk, or refuses it as any request would be."""
    body, request, turn, settings = read
    assert turn and isinstance(request.prompt, Chat)
    seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
    sessions, keeps = (request.session, request.parent_session), request.prompt.keeps_reasoning
    job = _Job(int(time.time()), seed, *sessions, keeps, settings)
    reply = _reply(turn.id, model, body, job)
    events = reply.queued()
    turn.object, turn.job = msgspec.json.encode(events[0]["response"]), msgspec.msgpack.encode(job)
    lane = Lane(model.spec.name, request.caller, request.is_flex, is_suspect=False)
    opening = Step(0, reply.count, reply.frames(events))
    store = partial(service.responses.submit, turn, lane, opening)
    await fitted(model, body, request, partial(model.accept, request, record, store))
    return events[0]["response"]


def _reply(response: str, model: Model, body: ResponsesBody, job: _Job) -> ResponseReply:
    head = {"store": True, "background": True, "created_at": job.created_at}
    request_id = response.removeprefix("resp_")
    return ResponseReply(request_id, model.spec.name, body, model.encoder.tokenizer, **head)


async def run_background(service: Service, lease: Lease) -> Ending:
    with closing(_Attempt(service, lease)) as attempt:
        return await attempt.run()


class _Attempt:
    """Runs a response until it ends, or until it has to wait for capacity or the database."""

    _job: _Job
    _body: ResponsesBody
    _reply: ResponseReply

    def __init__(self, service: Service, lease: Lease) -> None:
        self._service, self._lease, self._model = service, lease, service.model(lease.lane.model)
        self._id, self._caller = lease.claim.id, lease.claim.caller
        self._memory = Reservation(service.memory, self._caller.account)
        self._record = Record(
            protocol="background",
            headers={"x-request-id": self._id},
            operation="chat",
            caller=self._caller,
        )
        self._steps = 0

    async def run(self) -> Ending:
        model, storage = self._model, self._service.responses
        request = await self._load()
        bill, steps = await storage.read(self._caller.account, read_run, self._id)
        self._steps = len(steps)
        replay = partial(self._replay, bill, steps)
        start = partial(model.resume, request, self._record, replay, is_new=not bill)
        try:
            with closing(await fitted(model, self._body, request, start)) as generation:
                return await self._generate(generation)
        except RequestError as error:
            raise self._body.client_error(error) from None

    def close(self) -> None:
        self._memory.release()
        if state := self._record.state:
            self._lease.losses = state.losses
        if self._record.is_accepted and self._record.attempts:  # a wait for room is no request
            self._model.observer.finish(self._record)

    async def _load(self) -> Request:
        storage, account = self._service.responses, self._caller.account
        loader = Loader(self._service, self._memory, "input")
        stored = await storage.find(account, self._id)
        self._lease.size = stored.history_size + stored.object_size
        items = await loader.history(stored, has_last_output=False)
        if not (packed := await storage.read(account, read_job, self._id)):
            raise not_found(self._id)
        self._job = msgspec.msgpack.decode(packed, type=_Job)
        await loader.reserve(len(self._job.settings))
        await loader.reserve_values(self._job.settings)

        def convert() -> Request:
            self._body = parse(self._job.settings, ResponsesBody)
            self._body.earlier = parse_items(items)
            return self._body.request()

        request, job = await loader.run(convert), self._job
        assert isinstance(request.prompt, Chat)
        request.prompt.keeps_reasoning = job.keeps_reasoning
        request.caller, request.size, request.may_queue = self._caller, loader.size, True
        request.seed, request.session = job.seed, job.session
        request.parent_session = job.parent_session
        return request

    async def _replay(self, bill: bytes | None, steps: list[bytes], state: RequestState) -> None:
        """Puts the token log and the reply in the state that they had after the last step."""
        log, choice = state.log, state.log.choices[0]
        if choice.processor.make_id is random_id:
            numbers, stem = count(), self._id[-20:]
            choice.processor.make_id = lambda given, name: f"call_{stem}{next(numbers):04x}"
        self._reply = reply = _reply(self._id, self._model, self._body, self._job)
        reply.queued()
        if bill:
            reply.started()
        for step in steps[OPENING_STEPS:]:
            own = msgspec.msgpack.decode(step, type=_Tokens)
            log.append(Tokens(state.id, 0, log.generated, own.tokens, own.logprobs, None))
            is_same = _digest(reply.chunks(log.take_deltas(), None)) == own.digest
            if not is_same or log.ended or log.generated >= state.submit.max_tokens:
                message = "The model has changed, so the response cannot go on where it stopped."
                raise RequestError(Problem.FAILED, message)
            await asyncio.sleep(0)
        if bill and log.generated:  # from here on, it is like a request whose worker was lost
            state.accepted = True
            state.first_cached = msgspec.json.decode(bill, type=Entry).usage.cached_tokens
        state.losses, log.journal = self._lease.losses, []

    async def _generate(self, generation: Generation) -> Ending:
        state, reply = generation.state, self._reply
        log = state.log
        if self._steps < OPENING_STEPS:
            await self._store(self._step(reply.started(), []), self._entry(state))
        async for deltas in generation.deltas():
            # The log goes on growing during any wait, so all that a step needs is taken here.
            notices, log.journal = log.journal or [], []
            has_ended, error, entry = log.ended, log.error, self._entry(state)
            if error and error.problem in TRANSIENT:
                raise error
            usage = generation.final_usage(deltas)
            if notices and self._steps == OPENING_STEPS:  # it may have waited at the worker too
                await self._model.budgets.check(self._caller)
            events = await generation.render(partial(reply.chunks, deltas, usage), deltas)
            if has_ended:
                response = (reply.failure(error) if error else [events.pop()])[0]["response"]
                reply.count -= 1  # readers make the last event from the response object
                output = NO_ITEMS if error else past_items(response)
                step = Step(self._steps, reply.count, reply.frames(events))
                return Ending(step, msgspec.json.encode(response), output, entry)
            if notices:
                await self._store(self._step(events, notices), entry)
        raise AssertionError("the last deltas end the response")

    def _step(self, events: list[Json], notices: list[Tokens]) -> Step:
        tokens = [token for notice in notices for token in notice.tokens]
        logprobs = [each for notice in notices for each in notice.logprobs]
        packed = msgspec.msgpack.encode(_Tokens(tokens, logprobs, _digest(events)))
        frames = self._reply.frames(events)
        return Step(self._steps, self._reply.count, frames, packed, output_changes(events))

    async def _store(self, step: Step, entry: Entry) -> None:
        await self._lease.store(Progress(step, msgspec.json.encode(entry)))
        self._steps += 1

    def _entry(self, state: RequestState) -> Entry:
        entry = entry_for(state, self._model.spec, self._caller, time.time())
        return replace(entry, id=self._id.removeprefix("resp_"))


def _digest(events: list[Json]) -> int:
    """Leaves out other fields, which a later release may add to during a rolling upgrade."""
    told = [[each.get(key) for key in ("sequence_number", "item_id", "delta")] for each in events]
    return zlib.crc32(msgspec.json.encode(told))
