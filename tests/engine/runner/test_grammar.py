"""Grammars in their real processes: right masks, and what one account's grammars may cost."""

import asyncio
import os
import signal
from contextlib import closing

import psutil
import pytest

from engine.runner.grammar import Grammars
from engine.runner.masks import connection
from engine.runner.masks.connection import Connection
from engine.runner.masks.messages import Queries
from engine.scheduler.plan import GrammarError
from tests.support.http import eventually
from tests.support.submits import make_submit

NAMES = 'start: ("[name]=" /[a-c]+/ ";")+'
# Each "x" can be parsed in more ways than the last. Thousands take minutes, in one call.
TRAP = 'start: "a" e | /b+/\ne: e e | "x" | "y"'
LARGE = "start: T\nT: " + " | ".join(f'"{number * 7919:x}"' for number in range(200_000))


@pytest.fixture
async def grammars(agent_kimi):
    with closing(Grammars(agent_kimi, 1, lambda: None)) as running:
        yield running


def started(grammars, grammar=NAMES, output=b"", **fields):
    (matcher,) = grammars.matchers(make_submit("", [1], grammar=grammar, **fields))
    matcher.extend(list(output))
    matcher.start()
    return matcher


async def allowed(matcher, drafts=b""):
    mask = await asyncio.wait_for(
        asyncio.wrap_future(matcher.mask_after(drafts) if drafts else matcher.mask()), 60
    )
    return bytes(token for token in range(256) if mask[token // 8] >> token % 8 & 1)


def process_of(matcher):
    return matcher._grammar.connection.process


async def test_a_matcher_rolls_back_rejected_draft_tokens(grammars):
    matcher = started(grammars, output=b"[name]=")
    drafts = b"a", b"ab;[na", b"abc", b"", b"b;"
    assert [await allowed(matcher, each) for each in drafts] == [
        b";abc", b"m", b";abc", b"abc", b"["
    ]  # fmt: skip
    with pytest.raises(GrammarError):
        await allowed(matcher, b"zz")
    matcher.extend(list(b"c;["))
    assert await allowed(matcher) == b"n"


async def test_each_token_is_sent_once_however_long_the_output(grammars, monkeypatch):
    def counted(self, message):
        if isinstance(message, Queries):
            sent.extend(len(query.tokens) for query in message.queries)
        send(self, message)

    send, sent = Connection.send, []
    monkeypatch.setattr(Connection, "send", counted)
    matcher = started(grammars, output=b"[name]=" + b"a" * 993)
    for _ in range(3):
        await allowed(matcher)
        matcher.extend(list(b"b"))
    assert sent == [1000, 1, 1]


async def test_a_grammar_that_turns_expensive_is_demoted_and_ends_with_its_request(grammars):
    trapped, own = started(grammars, TRAP), started(grammars)
    assert (await allowed(trapped), await allowed(own)) == (b"ab", b"[")
    trapped.extend(list(b"a" + b"x" * 2000))
    mask, process = trapped.mask(), process_of(trapped)
    await eventually(lambda: os.sched_getscheduler(process.pid) == os.SCHED_IDLE)
    assert (trapped.is_slow, trapped.is_ready(has_pending_token=False)) == (True, False)
    assert await allowed(own, b"[") == b"n"
    assert own.is_ready(has_pending_token=True), "the account's cheap grammar keeps its speed"
    assert os.sched_getscheduler(process_of(own).pid) == os.SCHED_OTHER
    trapped.close()
    assert "no longer used" in str(mask.exception(0))
    await eventually(lambda: not process.is_running())


async def test_accounts_have_their_own_turns_to_compile_whatever_their_salts(grammars):
    await allowed(started(grammars))
    server = connection._fork_server._server
    server.send_signal(signal.SIGSTOP)
    try:
        many = [started(grammars, owner=b"x", root=bytes([salt]) * 16) for salt in range(20)]
        other = started(grammars, owner=b"y", root=b"y" * 16)
        await asyncio.sleep(0)
        turns = [grammars._budgets[owner].compile_turns[False] for owner in (b"x", b"y")]
        assert [len(turn._waiters or ()) for turn in turns] == [18, 0]
        for matcher in many[1:]:
            matcher.close()
    finally:
        server.send_signal(signal.SIGCONT)
    assert (await allowed(many[0]), await allowed(other)) == (b"[", b"[")
    assert len(grammars._open) == 3, "those whose requests have left are not compiled"


async def test_a_long_compile_gets_only_idle_cores_and_ends_with_its_request(grammars):
    def policies():
        return {os.sched_getscheduler(thread.id) for thread in process.threads()}

    grammars._budgets[b"x"].compiling.spend(9)
    matcher = started(grammars, LARGE, owner=b"x")
    await eventually(lambda: matcher._grammar.connection)
    process = process_of(matcher)
    await eventually(lambda: policies() == {os.SCHED_OTHER, os.SCHED_IDLE})
    matcher.close()
    await eventually(lambda: not process.is_running())


async def test_memory_is_taken_from_unused_grammars_and_then_from_the_largest_account(
    grammars,
):
    small, unused = (started(grammars, owner=b"y", root=root * 16) for root in (b"a", b"b"))
    large = [started(grammars, owner=b"x", root=bytes([salt]) * 16) for salt in range(4)]
    await asyncio.gather(*map(allowed, [small, unused, *large]))
    cached = process_of(unused)
    unused.close()
    for grammar in grammars._open:
        grammar.measure()
    sizes = [matcher._grammar.memory_bytes for matcher in (small, *large)]
    grammars._max_bytes = sum(sizes) - min(sizes) // 2
    assert await allowed(small, b"[") == b"n"
    await eventually(lambda: not cached.is_running())
    results = await asyncio.gather(*(allowed(m, b"[") for m in large), return_exceptions=True)
    (error,) = (result for result in results if result != b"n")
    assert "this account's use the most" in str(error)
    assert await allowed(small, b"[n") == b"a"


async def test_only_so_many_unused_grammars_are_kept(grammars, monkeypatch):
    monkeypatch.setattr("engine.runner.grammar._MAX_UNUSED", 3)
    for salt in b"yxwvuy":
        matcher = started(grammars, owner=bytes([salt == ord("y")]), root=bytes([salt]) * 16)
        await allowed(matcher)
        matcher.close()
    assert (len(grammars._open), grammars.compiled) == (3, 5), "the other account's one stayed"


async def test_a_killed_process_is_replaced_and_the_output_parsed_again(grammars):
    matcher = started(grammars, output=b"[name]=a")
    assert await allowed(matcher) == b";abc"
    process_of(matcher).kill()
    assert await allowed(matcher, b";") == b"["
    process = process_of(matcher)
    connection._fork_server._server.kill()
    await eventually(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    assert await allowed(matcher, b";[") == b"n"


async def test_a_grammar_that_passes_its_memory_limit_fails_alone(grammars, monkeypatch):
    def lower_the_limit(self, *arguments):
        connect(self, *arguments)
        used = self.process.memory_info().data
        assert 0 < self.process.rlimit(psutil.RLIMIT_DATA)[0] - used <= 1 << 30
        self.process.rlimit(psutil.RLIMIT_DATA, (used + (24 << 20),) * 2)

    connect = Connection.__init__
    monkeypatch.setattr(Connection, "__init__", lower_the_limit)
    small, large = started(grammars), started(grammars, output=b"[name]=a;" * 200_000, root=b"x")
    with pytest.raises(GrammarError, match="limit of 1 GiB"):
        await allowed(large)
    assert await allowed(small) == b"["


async def test_a_demoted_grammar_gets_a_new_chance_once_its_account_is_out_of_debt(grammars):
    first, credit = started(grammars, owner=b"x"), grammars._budgets[b"x"].masking
    await allowed(first)
    first._grammar.demote()
    credit.spend(9)
    assert started(grammars, owner=b"x")._grammar is first._grammar
    other = started(grammars, "start: /a+/", owner=b"x")
    assert other.is_slow
    credit.spend(-9)
    assert (other.is_slow, started(grammars, owner=b"x").is_slow) == (False, False)


async def test_further_choices_count_as_slow_until_a_new_grammar_has_been_tried(grammars):
    first, second = grammars.matchers(make_submit("", [1], grammar=NAMES, choices=2))
    first.start()
    second.start()
    first.extend(list(b"[name]=" + b"a" * 24))
    assert (first.is_slow, second.is_slow) == (False, True)
    first.extend(list(b"a"))
    assert not second.is_slow
