"""One served model. Every API calls `Model.start`, which validates, admits and places a request.

A background response does the same in two halves: `accept` admits it, and `resume` places it.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache, partial
from typing import TypeAlias

from baton.blocks import BLOCK_TOKENS
from baton.hashing import reusable_blocks
from baton.specs import GroupSpec
from router.accounts.budgets import Budgets
from router.accounts.ledger import Ledger
from router.accounts.limits import Limiter
from router.accounts.pools import Pools
from router.accounts.usage import Meter, entry_for
from router.chat.next_turn import Reply
from router.dispatch.request_state import RequestState
from router.dispatch.timeline import Timeline
from router.dispatch.token_log import TokenLog
from router.errors import RequestError, busy, invalid
from router.fleet.fleet import Fleet
from router.fleet.generation import Generation
from router.flex import FlexQueue
from router.memory import (
    BACKGROUND,
    INTERACTIVE,
    MemoryBudget,
    Reservation,
    prompt_cost,
)
from router.next_turns import NextTurns
from router.placement.affinity import session_key
from router.placement.pins import PREFILL_HEADER
from router.placement.view import WorkerView
from router.preprocessor import Preprocessed, Preprocessor
from router.prompt_log import PromptLog
from router.request import Caller, Request
from router.telemetry.observer import Observer
from router.telemetry.record import Record
from router.thread_pool import ThreadPools

_Replay: TypeAlias = Callable[[RequestState], Awaitable[None]]


class Model:
    def __init__(
        self,
        groups: list[GroupSpec],
        fleet: Fleet,
        thread_pools: ThreadPools,
        memory: MemoryBudget,
        limiter: Limiter,
        ledger: Ledger,
        budgets: Budgets,
        observer: Observer,
    ) -> None:
        self.spec, self.pools, self.thread_pools = groups[0].model, Pools(groups), thread_pools
        self._fleet, self._limiter, self._ledger, self.observer = fleet, limiter, ledger, observer
        self.memory, self.budgets = memory, budgets
        self.flex = FlexQueue(lambda account: self.workers(self.pools.decoders(account)))
        self._preprocessor = Preprocessor(self.spec, thread_pools)
        self.encoder = self._preprocessor.encoder
        self.routing = fleet.dispatcher.routings[self.spec.name]
        self.next_turns = NextTurns(self.routing, self._preprocessor, fleet, memory)
        self.tool_schema_fallbacks = 0

    def workers(self, groups: Container[str]) -> list[WorkerView]:
        return self.routing.workers_of(self._fleet.workers.values(), groups)

    async def start(self, request: Request, record: Record) -> Generation:
        """Returns once a decode worker has accepted the request, or raises `RequestError`."""

        async def admit_and_place() -> Generation:
            async with self._admitted(request, may_shed=not request.is_flex) as prompt:
                return await self._place(request, prompt, record)

        with self._validated(request, record):
            if not request.is_background:
                return await admit_and_place()
            await self.budgets.check(request.caller)
            if request.is_flex:
                return await self.flex.start(request, record, admit_and_place)
            # A batch item, to which rate limits do not apply.
            return await self._place(request, await self._preprocess(request), record)

    async def accept(
        self, request: Request, record: Record, store: Callable[[], Awaitable[None]]
    ) -> None:
        """Admits a request as `start` does, and then stores it for `resume`."""
        with self._validated(request, record):
            async with self._admitted(request, may_shed=False):
                await store()

    async def resume(
        self, request: Request, record: Record, replay: _Replay, *, is_new: bool
    ) -> Generation:
        """Runs an accepted request from the tokens that `replay` adds. The caller bills it."""

        async def place() -> Generation:
            if is_new:  # others may have used these up while it waited
                self._limiter.check(request.caller, requests=0)
                await self.budgets.check(request.caller)
            return await self._place(request, await self._preprocess(request), record, replay)

        with self._validated(request, record):
            return await (self.flex.start(request, record, place) if request.is_flex else place())

    async def tokenize(self, request: Request) -> list[int]:
        await self._preprocessor.fetch_images(request)
        return await self._preprocessor.tokenize(request)

    async def check_prompts(
        self, request: Request, record: Record, prompts: list[str | list[int]]
    ) -> int:
        """Refuses a list before any of it runs. Returns the bytes that showing it will take."""
        with self._validated(request, record):
            if not request.is_flex:
                self._limiter.check(request.caller)  # before the cost of tokenizing them all
            await self.budgets.check(request.caller)
            return await self._preprocessor.check(request, prompts, self._capacity(request)[1])

    @contextmanager
    def _validated(self, request: Request, record: Record) -> Iterator[None]:
        """Refuses what could never run. Afterwards, records the limits for the reply's headers."""
        record.model = self.spec.name
        if not request.pin.decode:
            self.pools.check(request.caller.account)
        self._preprocessor.validate(request)
        try:
            yield
        finally:
            record.allowances = self._limiter.allowances(request.caller)

    @asynccontextmanager
    async def _admitted(self, request: Request, *, may_shed: bool) -> AsyncIterator[Preprocessed]:
        """Applies the limits, the cheapest first. If the block refuses the request, it is refunded.

        With `may_shed`, a saturated cluster refuses it before it is tokenized.
        """
        caller = request.caller
        self._limiter.check(caller)
        if may_shed and self._fleet.dispatcher.rejects_early(self.routing, caller.account):
            raise busy()
        await self.budgets.check(caller)
        prompt = await self._preprocess(request)
        await self._limiter.admit(caller, len(prompt.tokens))
        try:
            yield prompt
        except RequestError:
            self._limiter.charge(caller, -1, -len(prompt.tokens))
            raise

    async def _preprocess(self, request: Request) -> Preprocessed:
        await self._preprocessor.fetch_images(request)
        return await self._preprocessor.run(request, *self._capacity(request))

    def _capacity(self, request: Request) -> tuple[set[bytes], int]:
        """Returns the decode workers' fingerprints, and the longest sequence that fits."""
        decoders, context = self.pools.decoders(request.caller.account), self.spec.max_context
        infos = [worker.info for worker in self.workers(decoders)]
        # A KV pool that was sized on the GPU at start-up may hold less than the model's context.
        last = 0 if self.spec.draft else 1  # only a draft model writes KV for the last token
        last -= request.is_prompt_only  # even then, a worker samples one
        room = max((info.blocks_total * BLOCK_TOKENS + last for info in infos), default=context)
        if request.is_background and {info.group for info in infos} != decoders:
            room = context  # a batch item can wait for the group that has no worker now
        return {info.fingerprint for info in infos}, min(context, room)

    async def _place(
        self, request: Request, prompt: Preprocessed, record: Record, replay: _Replay | None = None
    ) -> Generation:
        state = self._new_state(request, prompt, record)
        if replay:
            await replay(state)
        memory, record.state = self._reserve(request, prompt), state
        meter = partial(
            entry_for, state, self.spec, request.caller, is_streamed=request.is_streamed
        )
        reply = Reply() if prompt.for_warm_up and not state.log.generated else None
        bill_once = cache(partial(self._bill, state, request.caller, None if replay else meter))

        async def settle() -> None:
            bill_once()
            await self.budgets.settle(state.account)

        def close() -> None:
            memory.release()
            bill_once()
            if reply and prompt.for_warm_up:
                self.next_turns.add(state, prompt.for_warm_up, reply, request.size)

        generation = self._fleet.begin(state, close)
        generation.reply = reply
        if self.budgets.covers(request.caller) and not (state.is_batch_item or replay):
            generation.before_end = settle
        generation.unenforced = prompt.reply_spec.unenforced
        generation.threads = self.thread_pools.interactive
        try:
            await generation.admitted()
        except BaseException:
            generation.close()
            raise
        if request.is_streamed:  # a whole reply that is lost with its router is not billed
            self._ledger.follow(state.id, meter)
        return generation

    def _new_state(self, request: Request, prompt: Preprocessed, record: Record) -> RequestState:
        account, routing = request.caller.account, self.routing
        pinned = request.pin.groups(self._fleet.workers, self.spec.name)
        if request.pin.is_remote and not reusable_blocks(len(prompt.tokens)):
            complaint = f"a prompt needs {BLOCK_TOKENS} tokens to have a block that can move"
            raise invalid(PREFILL_HEADER, complaint)
        if request.pin.is_remote and request.prompt_logprobs is not None:
            raise invalid(PREFILL_HEADER, "only a decode worker can score a prompt")
        self.tool_schema_fallbacks += prompt.reply_spec.fallbacks
        names = request.session, request.parent_session
        session, parent = (session_key(self.spec.name, account, n) if n else None for n in names)
        submit = self._preprocessor.make_submit(record.id, request, prompt)
        submit.sessions = {session: time.time()} if session else {}
        processors = [prompt.reply_spec.new_processor() for _ in range(request.choices)]
        may_cut = bool(request.format and request.format.may_be_cut)
        log = TokenLog(
            submit,
            processors,
            lists_tokens=request.lists_tokens,
            may_cut_format=may_cut,
            scores_stop=request.echoes,
        )
        return RequestState(
            submit=submit,
            log=log,
            prompt_log=_prompt_log(request, prompt),
            is_prompt_only=request.is_prompt_only,
            routing=routing,
            account=account,
            groups=self.pools.groups(account) | pinned,
            hashes=prompt.hashes,
            home=self._fleet.sessions.home(session, parent),
            timeout=request.timeout,
            busy_threshold=request.busy_threshold,
            is_flex=request.is_flex,
            salt=request.salt,
            pin=request.pin,
            timeline=Timeline(routing.counters, record.arrived, is_timed=not request.is_background),
        )

    def _reserve(self, request: Request, prompt: Preprocessed) -> Reservation:
        """The prompt, its pixels and its grammar are kept until the end, for failover."""
        multiple = BACKGROUND if request.is_background else INTERACTIVE
        memory = Reservation(self.memory, request.caller.account, multiple)
        pixels = sum(len(image.pixels) for image in prompt.images)
        grammar = len(prompt.reply_spec.grammar or "")
        schemas = prompt.reply_spec.held_bytes
        cost = prompt_cost(len(prompt.tokens), pixels + grammar + schemas)
        memory.resize_now(cost + prompt.shown_bytes)
        return memory

    def _bill(self, state: RequestState, caller: Caller, meter: Meter | None) -> None:
        if not state.accepted or state.is_batch_item:
            return  # a batch item is billed in the transaction that stores its result
        if tokens := sum(attempt.tokens for attempt in state.timeline.attempts):  # not replayed
            self._limiter.charge(caller, 0, tokens)
            if not state.is_flex:
                self.routing.costs.traffic.finished(tokens // state.submit.choices)
        if meter:
            self._ledger.add(meter(time.time()))


def _prompt_log(request: Request, prompt: Preprocessed) -> PromptLog | None:
    if not request.echoes and request.prompt_logprobs is None:
        return None
    text = request.prompt if isinstance(request.prompt, str) else None
    return PromptLog(prompt.tokens, text, prompt.images, request.prompt_logprobs)
