"""Structured output with llguidance. A mask depends only on the output, so replays agree.

Each grammar runs in a process of its own, which makes a step's masks during the forward pass. A
sequence whose mask comes late sits out until it is there. If a grammar uses too much CPU time, it
is demoted: its process gets only idle cores, and its sequences always wait for their masks first.
"""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice

from baton.messages import Submit
from baton.specs import ModelSpec
from engine.runner.masks.budget import AccountBudget
from engine.runner.masks.compiled import CompiledGrammar
from engine.runner.masks.connection import load_tokenizer
from engine.runner.masks.matcher import Matcher
from engine.runner.masks.messages import TokenizerSpec
from engine.scheduler.plan import Lookahead

# The memory of all of a worker's grammars, which grows with `max_running`.
_MIN_BYTES, _BYTES_PER_SEQUENCE = 2 << 30, 32 << 20
_MAX_UNUSED = 64
_MEASURE_SECONDS, _MEASURED_AT_ONCE = 0.02, 16
_NO_MEMORY = "the worker's memory for grammars is full, and this account's use the most"


class Grammars:
    """A worker's compiled grammars. Accounts and cache salts share none."""

    def __init__(self, spec: ModelSpec, max_running: int, on_answer: Callable[[], object]) -> None:
        vocab_size = spec.architecture.vocab_size
        self._tokenizer = TokenizerSpec(spec.folder, vocab_size, tuple(spec.stop_tokens))
        self._on_answer, self._loop = on_answer, asyncio.get_running_loop()
        self._max_bytes = max(_MIN_BYTES, _BYTES_PER_SEQUENCE * max_running)
        self._budgets: dict[bytes, AccountBudget] = defaultdict(AccountBudget)
        self._cache: dict[tuple[bytes, str], CompiledGrammar] = {}  # those that new requests get
        # Both are ordered sets, with the one that was used, or measured, longest ago first.
        self._open: dict[CompiledGrammar, None] = {}
        self._unmeasured: dict[CompiledGrammar, None] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._lookaheads: list[Future[Lookahead]] = []
        self._answered = asyncio.Event()
        self._calls: deque[Callable[[], object]] = deque()
        self.compiled = 0

    async def start(self) -> None:
        await asyncio.to_thread(load_tokenizer, self._tokenizer)

    def close(self) -> None:
        for grammar in list(self._open):
            self._close(grammar, "the worker has stopped")

    def matchers(self, submit: Submit) -> list[Matcher]:
        """They cost nothing until the scheduler admits their sequences."""
        return [Matcher(self, submit, index) for index in range(submit.choices)]

    async def wait_for_lookaheads(self, seconds: float) -> None:
        """Call it before a plan. A sequence whose lookahead is late gets no draft tokens."""
        if not self._lookaheads:
            return
        expected, self._lookaheads = self._lookaheads, []
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while expected := [each for each in expected if not each.done()]:
                    self._answered.clear()
                    await self._answered.wait()

    def expect(self, lookahead: Future[Lookahead]) -> None:
        self._lookaheads.append(lookahead)

    def call_on_loop(self, work: Callable[[], object]) -> None:
        """For the engine thread. A step's calls wake the loop once, and run before its commit."""
        self._calls.append(work)
        if len(self._calls) == 1:
            self._loop.call_soon_threadsafe(self._run_calls)

    def acquire(self, submit: Submit) -> CompiledGrammar:
        grammar = self._cache.get((submit.root, submit.grammar or ""))
        budget = self._budgets[submit.tenant[0]]
        # A process cannot regain its priority, so a demoted grammar's next chance is a new one.
        if not grammar or grammar.has_erred or (grammar.is_demoted and budget.masking.seconds > 0):
            if grammar and not grammar.sequences:
                self._close(grammar)
            grammar = CompiledGrammar(submit, self._tokenizer, budget, self._changed)
            self._cache[grammar.key], self._open[grammar] = grammar, None
            self.compiled += 1
        return grammar

    def release(self, grammar: CompiledGrammar) -> None:
        """When its last sequence has left, a grammar is kept unless that would cost CPU time."""
        if grammar.sequences or grammar not in self._open:
            return
        grammar.measure()
        if grammar.is_reusable and self._cache.get(grammar.key) is grammar:
            self._open[grammar] = self._open.pop(grammar)
            self._limit_memory()
        else:
            self._close(grammar)

    def _run_calls(self) -> None:
        while self._calls:
            self._calls.popleft()()

    def _changed(self, grammar: CompiledGrammar) -> None:
        self._unmeasured[grammar] = None
        self._timer = self._timer or self._loop.call_later(_MEASURE_SECONDS, self._measure)
        self._answered.set()
        self._on_answer()

    def _measure(self) -> None:
        for grammar in list(islice(self._unmeasured, _MEASURED_AT_ONCE)):
            del self._unmeasured[grammar]
            grammar.measure()
            if not (grammar.sequences or grammar.is_reusable):
                self._close(grammar)
            elif grammar.is_working:
                self._unmeasured[grammar] = None
        self._limit_memory()
        again = self._unmeasured
        self._timer = self._loop.call_later(_MEASURE_SECONDS, self._measure) if again else None

    def _limit_memory(self) -> None:
        """Unused grammars go first. The account that holds the most memory is the one to lose."""
        while True:
            unused = [grammar for grammar in self._open if not grammar.sequences]
            total = sum(grammar.memory_bytes for grammar in self._open)
            if len(unused) <= _MAX_UNUSED and total <= self._max_bytes:
                return
            held = Counter[bytes]()
            for grammar in unused or self._open:
                held[grammar.account] += grammar.memory_bytes
            if unused:
                self._close(max(unused, key=lambda g: held[g.account]))
            else:
                largest = max(self._open, key=lambda g: (held[g.account], g.memory_bytes))
                self._close(largest, _NO_MEMORY)
                self._on_answer()

    def _close(self, grammar: CompiledGrammar, failure: str = "it is no longer used") -> None:
        grammar.close(failure)
        self._open.pop(grammar, None)
        if self._cache.get(grammar.key) is grammar:
            del self._cache[grammar.key]
