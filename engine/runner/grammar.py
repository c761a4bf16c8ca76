"""Structured output with llguidance. A mask depends only on the output, so replays agree."""

from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from cachetools import LRUCache
from llguidance import LLMatcher

from baton.grammar import LIMITS, summarize_error
from baton.messages import Submit
from baton.specs import ModelSpec
from baton.vocabulary.load import load_vocabulary
from engine.scheduler.plan import GrammarError

_CACHED_CHARACTERS = 32 << 20
_MIN_CHARACTERS = 128 << 10  # a short grammar's automaton still grows as it is used
_COMPILERS = 2  # so that one hard grammar does not delay all the others


class Grammars:
    """Compiles on threads of its own, where llguidance releases the GIL."""

    def __init__(self, spec: ModelSpec) -> None:
        vocabulary = load_vocabulary(Path(spec.folder))
        self._tokenizer = vocabulary.for_grammars(spec.architecture.vocab_size, spec.stop_tokens)
        self._threads = ThreadPoolExecutor(_COMPILERS, "baton-grammars")
        self._background_thread = ThreadPoolExecutor(1, "baton-grammars")
        self._cache: LRUCache[tuple[bytes, str], tuple[int, Future[LLMatcher]]] = LRUCache(
            _CACHED_CHARACTERS, lambda entry: entry[0]
        )
        self.compiled = 0

    def matchers(self, submit: Submit, on_ready: Callable[[], object]) -> list["GrammarMatcher"]:
        """Accounts share no compiled grammars. `on_ready` may be called on any thread."""
        owner, grammar = submit.root, submit.grammar or ""
        if (owner, grammar) not in self._cache:
            size = min(max(len(grammar), _MIN_CHARACTERS), _CACHED_CHARACTERS)
            threads = self._background_thread if submit.is_background else self._threads
            self._cache[owner, grammar] = size, threads.submit(self._compile, grammar)
            self.compiled += 1
        _, compiled = self._cache[owner, grammar]
        compiled.add_done_callback(lambda _: on_ready())
        return [GrammarMatcher(compiled) for _ in range(submit.choices)]

    def close(self) -> None:
        for threads in (self._threads, self._background_thread):
            threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # the first mask is the slowest, and copies inherit its work
        return matcher


class GrammarMatcher:
    """One choice's grammar state. The scheduler and the sampler never use it at the same time."""

    def __init__(self, compiled: Future[LLMatcher]) -> None:
        self._compiled = compiled
        self._matcher: LLMatcher | None = None
        self._seen = array("i")

    @property
    def is_ready(self) -> bool:
        return self._compiled.done()

    def mask(self, output: Sequence[int]) -> bytes:
        matcher = self._after(output)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise GrammarError(summarize_error(matcher.get_error()))
        return mask

    def forced(self, output: Sequence[int]) -> list[int]:
        return self._after(output).compute_ff_tokens()

    def allows(self, output: Sequence[int], tokens: list[int]) -> int:
        return self._after(output).validate_tokens(tokens) if tokens else 0

    def _after(self, output: Sequence[int]) -> LLMatcher:
        """Advances to `output`, first rolling back rejected draft tokens and voided steps."""
        matcher, seen, wanted = self._matcher, self._seen, array("i", output)
        kept = min(len(seen), len(wanted))
        while seen[:kept] != wanted[:kept]:
            kept -= 1
        if matcher is None or (kept < len(seen) and not matcher.rollback(len(seen) - kept)):
            matcher, kept = self._compiled.result().deep_copy(), 0
        matcher.consume_tokens(wanted[kept:].tolist())
        self._matcher, self._seen = matcher, wanted
        return matcher
