"""One sequence's side of its grammar. It only asks: every answer is a future."""

from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from baton.messages import Submit
from engine.runner.masks.compiled import CompiledGrammar, Question
from engine.scheduler.plan import GrammarError, Lookahead

_TRIAL_TOKENS = 32  # in which a new grammar shows its cost, before many choices fill a step


class GrammarCache(Protocol):
    def acquire(self, submit: Submit) -> CompiledGrammar: ...

    def release(self, grammar: CompiledGrammar) -> None: ...

    def expect(self, lookahead: Future[Lookahead]) -> None: ...

    def call_on_loop(self, work: Callable[[], object]) -> None: ...


class Matcher:
    """A `GrammarMatcher`. Only `mask_after` may be called off the event loop."""

    def __init__(self, cache: GrammarCache, submit: Submit, index: int) -> None:
        self._cache, self._submit = cache, submit
        self._grammar: CompiledGrammar | None = None
        self._output = array("i")
        self._masks: dict[tuple[int, ...], Future[bytes]] = {}  # by the tokens after the output
        self._lookahead: Future[Lookahead] | None = None
        self._is_late, self._is_first = False, index == 0

    def start(self) -> None:
        if not self._grammar:
            self._grammar = self._cache.acquire(self._submit)
            self._id = self._grammar.join()
            self._is_late = bool(self._output)  # a resumed output must be parsed first

    def close(self) -> None:
        if grammar := self._grammar:
            self._grammar = None
            grammar.leave(self._id)
            self._cache.release(grammar)

    def extend(self, tokens: Sequence[int]) -> None:
        self._output.extend(tokens)
        if self._grammar:
            self._grammar.num_generated += len(tokens)
        masks, self._masks, self._lookahead, taken = self._masks, {}, None, tuple(tokens)
        for ahead, mask in masks.items():
            if ahead[: len(taken)] == taken:
                self._masks[ahead[len(taken) :]] = mask
            elif not mask.done():
                mask.cancel()

    @property
    def is_slow(self) -> bool:
        if not (grammar := self._grammar):
            return False
        return grammar.is_slow or (not self._is_first and grammar.num_generated < _TRIAL_TOKENS)

    def is_ready(self, *, has_pending_token: bool) -> bool:
        return self._is_prompt or (not has_pending_token and self._next_mask().done())

    def mark_late(self) -> None:
        self._is_late = True

    def mask(self) -> Future[bytes]:
        self._is_late = False
        return self._next_mask()

    def mask_after(self, tokens: Sequence[int]) -> Future[bytes]:
        mask = Future[bytes]()
        if any(token in self._submit.stop_tokens for token in tokens):
            # An error in the grammar's process would cost its next request a new compile.
            mask.set_exception(GrammarError("the output has ended"))
        else:
            self._cache.call_on_loop(partial(self._ask_for_mask, tuple(tokens), mask))
        return mask

    def look_ahead(self, guess: list[int]) -> None:
        if self._grammar and self._is_prompt:
            self._lookahead = Future()
            self._ask((), guess, self._lookahead)
            self._cache.expect(self._lookahead)

    @property
    def lookahead(self) -> Lookahead | None:
        return self._lookahead.result() if self._lookahead and self._lookahead.done() else None

    @property
    def _is_prompt(self) -> bool:
        """Whether a mask that is asked for with a step can be expected by that step's end."""
        return self._grammar is not None and self._grammar.is_fast and not self._is_late

    def _next_mask(self) -> Future[bytes]:
        if () not in self._masks:
            self._ask_for_mask((), Future())
        return self._masks[()]

    def _ask_for_mask(self, ahead: tuple[int, ...], mask: Future[bytes]) -> None:
        self._masks[ahead] = mask
        self._ask(ahead, None, mask)

    def _ask(self, ahead: tuple[int, ...], guess: list[int] | None, answer: Future[Any]) -> None:
        if self._grammar:
            output = self._output
            self._grammar.ask(Question(self._id, output, len(output), ahead, guess, answer))
