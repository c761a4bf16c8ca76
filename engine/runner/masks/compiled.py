"""One grammar of one account, as a worker sees it: a process, and a queue of questions for it."""

import asyncio
import logging
from array import array
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, nullcontext
from itertools import count
from typing import Any, NamedTuple

from baton.messages import Submit
from engine.runner.masks.budget import AccountBudget, Credit
from engine.runner.masks.connection import Connection, new_process
from engine.runner.masks.messages import Answer, Compile, Queries, Query, TokenizerSpec
from engine.runner.masks.process import MAX_BYTES, use_idle_cores
from engine.scheduler.plan import GrammarError, Lookahead

logger = logging.getLogger(__name__)

# The CPU time that is not charged: a few times what JSON needs, for a mask and for a token.
_FREE_MASK_SECONDS, _FREE_TOKEN_SECONDS = 500e-6, 20e-6
_MIN_COMPILE_SECONDS = 0.01  # at normal priority even in debt; most schemas need less
_OWN_CREDIT_SECONDS = 0.005  # so that an account's cheap grammars are spared
_LOST = f"its process died, probably at its limit of {MAX_BYTES >> 30} GiB of memory"


class Question(NamedTuple):
    """About the first `length` tokens of `output`, followed by `ahead`."""

    sequence: int
    output: "array[int]"
    length: int
    ahead: tuple[int, ...]
    guess: list[int] | None
    answer: Future[Any]


class CompiledGrammar:
    """It belongs to the event loop. Once demoted, its process gets only idle cores."""

    def __init__(
        self,
        submit: Submit,
        tokenizer: TokenizerSpec,
        budget: AccountBudget,
        on_change: Callable[["CompiledGrammar"], None],
    ) -> None:
        """`on_change` is called when the process has been given work, or has done some."""
        self.key = submit.root, submit.grammar or ""
        self.account, self._is_background = submit.tenant
        self._tokenizer, self._budget, self._on_change = tokenizer, budget, on_change
        self.is_compiled = self.is_demoted = self.is_working = self.has_erred = False
        self._is_suspect = budget.masking.seconds < 0
        self.num_generated = 0  # tokens, by all its sequences
        self._failure: str | None = None
        self._losses = 0  # of processes, since the last answer
        self.sequences: dict[int, int] = {}  # for each, the output tokens that the process has
        self._ids, self._finished = count(), list[int]()
        self._unsent: deque[Question] = deque()
        self._sent: deque[Question] = deque()
        self._has_news = asyncio.Event()
        self._credit, self._replay_seconds = Credit(_OWN_CREDIT_SECONDS), 0.0
        self.connection: Connection | None = None
        self._task = asyncio.create_task(self._run())

    @property
    def is_fast(self) -> bool:
        return self.is_compiled and not self.is_demoted

    @property
    def is_slow(self) -> bool:
        """A few expensive masks suffice. So does starting in debt, until that is repaid."""
        self._is_suspect = self._is_suspect and self._budget.masking.seconds < 0
        return self.is_demoted or self._is_suspect or self._credit.seconds < 0

    @property
    def is_reusable(self) -> bool:
        """An error may lie in the shared lexer, and a slow mask may take seconds yet."""
        return self.is_compiled and not self.has_erred and not (self.is_demoted and self.is_working)

    @property
    def memory_bytes(self) -> int:
        return len(self.key[1]) + self.connection.memory_bytes if self.connection else 0

    def join(self) -> int:
        self.sequences[sequence := next(self._ids)] = 0
        return sequence

    def leave(self, sequence: int) -> None:
        del self.sequences[sequence]
        self._finished.append(sequence)
        self._has_news.set()

    def ask(self, question: Question) -> None:
        if self._failure:
            _settle(question, Answer(error=self._failure))
        else:
            self._unsent.append(question)
            self._has_news.set()

    def measure(self) -> None:
        if self.connection:
            self.connection.measure_memory()
            self._charge(self.connection)

    def demote(self) -> None:
        self.is_demoted = True
        if self.connection:
            use_idle_cores(self.connection.process.pid)

    def close(self, failure: str) -> None:
        """Kills the process, whatever it is doing. The grammar's sequences then fail."""
        self._task.cancel()
        self._failure, self.connection = failure, None
        self.has_erred, self.is_compiled, self.is_working = True, False, False
        while self._sent or self._unsent:
            _settle((self._sent or self._unsent).popleft(), Answer(error=failure))

    async def _run(self) -> None:
        """Gives up when two processes in a row have died, since one may have been killed."""
        while self._losses < 2:
            try:
                await self._serve()
            except (EOFError, OSError) as error:
                logger.warning("A grammar's process has ended: %r", error)
            self._losses += 1
            self.is_compiled, self.is_working, self.connection = False, False, None
            self.sequences = dict.fromkeys(self.sequences, 0)
            self._unsent.extendleft(reversed(self._sent))
            self._sent.clear()
        self.close(_LOST)
        self._on_change(self)

    async def _serve(self) -> None:
        async with AsyncExitStack() as stack:
            async with self._budget.compile_turns[self._is_background]:
                connection = await stack.enter_async_context(new_process(self._tokenizer))
                await self._compile(connection)
            while True:
                if not (self._unsent or self._finished):
                    self._has_news.clear()
                    await self._has_news.wait()
                turn = self._budget.slow_turns[self._is_background]
                async with turn if self.is_demoted else nullcontext():
                    await self._exchange(connection)

    async def _compile(self, connection: Connection) -> None:
        self.connection, self.is_working = connection, True
        seconds = max(self._budget.compiling.seconds, _MIN_COMPILE_SECONDS)
        connection.send(Compile(self.key[1], seconds))
        self._on_change(self)
        await connection.receive(list[Answer])
        self._charge(connection)
        self.is_compiled, self.is_working = True, False
        if self.is_demoted:  # as its lost process was
            self.demote()
        self._on_change(self)

    async def _exchange(self, connection: Connection) -> None:
        """A demoted grammar gets one question at a time, so that none outlives its sequence."""
        while self._unsent and not (self.is_demoted and self._sent):
            question = self._unsent.popleft()
            if question.sequence in self.sequences and not question.answer.cancelled():
                self._sent.append(question)
        queries = [self._query(question) for question in self._sent]
        self._replay_seconds = _FREE_TOKEN_SECONDS * sum(len(query.tokens) for query in queries)
        connection.send(Queries(queries, self._finished))
        self._finished, self.is_working = [], bool(self._sent)
        self._on_change(self)
        while self._sent:
            answers = await connection.receive(list[Answer])
            self._charge(connection, sum(bool(answer.mask) for answer in answers))
            for answer in answers:
                self.has_erred |= answer.error is not None
                _settle(self._sent.popleft(), answer)
            self.is_working, self._losses = bool(self._sent), 0
            self._on_change(self)

    def _charge(self, connection: Connection, num_masks: int = 0) -> None:
        """Demotes the process if both it and its account have used too much CPU time."""
        seconds = connection.take_cpu_seconds()
        if not self.is_compiled:
            self._budget.compiling.spend(seconds)
            return
        replay = min(seconds, self._replay_seconds)
        self._replay_seconds -= replay
        credits = self._credit, self._budget.masking
        for credit in credits:
            credit.spend(seconds - replay - num_masks * _FREE_MASK_SECONDS)
        if not self.is_demoted and all(credit.seconds < 0 for credit in credits):
            self.demote()

    def _query(self, question: Question) -> Query:
        kept, self.sequences[question.sequence] = self.sequences[question.sequence], question.length
        tokens = [*question.output[kept : question.length], *question.ahead]
        return Query(question.sequence, kept, tokens, question.guess)


def _settle(question: Question, answer: Answer) -> None:
    if question.answer.cancelled():
        return
    if question.guess is not None:
        question.answer.set_result(Lookahead(answer.forced, answer.num_allowed))
    elif answer.error is not None:
        question.answer.set_exception(GrammarError(answer.error))
    else:
        question.answer.set_result(answer.mask)
