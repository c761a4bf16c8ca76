"""The processes that run llguidance: one for each grammar, forked from one that has the tokenizer.

Threads would not do. One call into llguidance can take seconds and hundreds of megabytes, cannot be
interrupted, and may hold the GIL. A process can be measured, given a lower priority, and killed.
"""

import ctypes
import os
import resource
import signal
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NoReturn, TypeVar

import msgspec
import psutil
from llguidance import LLMatcher, LLTokenizer

from baton.grammar import LIMITS, summarize_error
from baton.vocabulary.load import load_vocabulary
from engine.runner.masks.messages import (
    HEADER,
    Answer,
    Compile,
    Queries,
    Query,
    TokenizerSpec,
    framed,
)

T = TypeVar("T")

MAX_BYTES = 1 << 30  # that one grammar may allocate, for all its sequences
_STACK_BYTES = 8 << 20
_SEND_SECONDS = 0.001  # answers are sent in groups, since each send wakes the worker
_MAX_FORCED = 256  # the most draft tokens that a step can have for one sequence
_PR_SET_PDEATHSIG = 1


class Parsers:
    """The parser states of one grammar's sequences. They share the lexer, which grows with use."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._start = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
        self._start.compute_bitmask()  # the first mask is the slowest, and copies inherit its work
        self._states: dict[int, tuple[LLMatcher, list[int]]] = {}

    def answer(self, query: Query) -> Answer:
        matcher = self._advance(query)
        if query.guess is not None:
            forced = matcher.compute_ff_tokens()[:_MAX_FORCED]
            allowed = matcher.validate_tokens(query.guess) if query.guess else 0
            return Answer(forced=forced, num_allowed=allowed)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            return Answer(error=summarize_error(matcher.get_error()))
        return Answer(mask)

    def forget(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def _advance(self, query: Query) -> LLMatcher:
        """First rolls back rejected draft tokens, and those of voided steps."""
        matcher, seen = self._states.get(query.sequence, (None, []))
        kept = query.kept
        for old, new in zip(seen[kept:], query.tokens, strict=False):
            if old != new:
                break
            kept += 1
        surplus = len(seen) - kept
        seen[query.kept :] = query.tokens
        if matcher is None or (surplus and not matcher.rollback(surplus)):
            matcher, kept = self._start.deep_copy(), 0
        matcher.consume_tokens(seen[kept:])
        self._states[query.sequence] = matcher, seen
        return matcher


def use_idle_cores(thread: int) -> None:
    """Any other thread then preempts this one. Only root could undo it."""
    with suppress(OSError):  # it has ended, or a sandbox lacks the policy
        os.setpriority(os.PRIO_PROCESS, thread, 19)
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


def fork_on_request(control: socket.socket) -> None:
    """Each request is a `TokenizerSpec`, and the socket on which the new process is to serve."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C lets streams finish
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that children leave no zombies
    threading.stack_size(_STACK_BYTES)
    while (request := socket.recv_fds(control, 1 << 16, 1))[0]:
        with socket.socket(fileno=request[1][0]) as link:
            tokenizer = _tokenizer(msgspec.msgpack.decode(request[0], type=TokenizerSpec))
            with suppress(OSError):  # a failed fork must not end the other grammars' processes
                if not os.fork():
                    control.close()
                    _run(link, tokenizer)


@lru_cache(4)
def _tokenizer(spec: TokenizerSpec) -> LLTokenizer:
    return load_vocabulary(Path(spec.folder)).for_grammars(spec.vocab_size, list(spec.stop_tokens))


def _run(link: socket.socket, tokenizer: LLTokenizer) -> NoReturn:
    try:
        _confine()
        link.sendall(framed(os.getpid()))
        _serve(link, tokenizer)
    except (EOFError, ConnectionError):
        pass  # the worker has no more use for this grammar
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _confine() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit = psutil.Process().memory_info().data + MAX_BYTES
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    with suppress(OSError):
        Path("/proc/self/comm").write_text("baton-grammar")
        Path("/proc/self/oom_score_adj").write_text("1000")


def _serve(link: socket.socket, tokenizer: LLTokenizer) -> NoReturn:
    incoming = link.makefile("rb")
    parsers = _compile(tokenizer, _receive(incoming, Compile))
    link.sendall(framed([]))
    while True:
        batch = _receive(incoming, Queries)
        for sequence in batch.finished:
            parsers.forget(sequence)
        answers, sent_at = [], time.monotonic()
        for query in batch.queries:
            answers.append(parsers.answer(query))
            if query is batch.queries[-1] or time.monotonic() - sent_at > _SEND_SECONDS:
                link.sendall(framed(answers))
                answers, sent_at = [], time.monotonic()


def _compile(tokenizer: LLTokenizer, request: Compile) -> Parsers:
    """Runs on a thread, so that a long compile loses its priority and the masks keep theirs."""
    thread, deadline = ThreadPoolExecutor(1), time.process_time() + request.urgent_seconds
    thread_id = thread.submit(threading.get_native_id).result()
    compiling = thread.submit(Parsers, tokenizer, request.grammar)
    while not compiling.done():
        if (left := deadline - time.process_time()) <= 0:
            use_idle_cores(thread_id)
            break
        wait([compiling], left)
    thread.shutdown(wait=False)
    return compiling.result()


def _receive(incoming: BinaryIO, kind: type[T]) -> T:
    if not (header := incoming.read(HEADER.size)):
        raise EOFError
    (size,) = HEADER.unpack(header)
    if len(body := incoming.read(size)) < size:
        raise EOFError
    return msgspec.msgpack.decode(body, type=kind)


if __name__ == "__main__":
    fork_on_request(socket.socket(fileno=sys.stdin.fileno()))
