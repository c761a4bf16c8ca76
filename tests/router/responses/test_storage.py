"""What the database keeps of responses, and what it removes."""

import asyncio
from contextlib import closing
from decimal import Decimal

import msgspec
import pytest
from sqlalchemy import event

from baton.specs import Price
from router.accounts.usage import Entry
from router.errors import Problem, RequestError
from router.request import Caller, Usage
from router.responses import endings, records, runs, space
from router.responses.runs import MAX_TRIES, Lane, Progress, Step
from router.responses.space import ROW_BYTES, Turn
from router.responses.storage import Storage
from router.settings import ResponseSettings
from router.store.migrate import open_database

ROOMY, LEASE = 1 << 30, 10
LANE, SUSPECTS = Lane("m", Caller("a"), False, False), Lane("m", Caller("a"), False, True)
TABLES = "responses", "response_contents", "response_steps", "response_runs"


@pytest.fixture
def db(location):
    with closing(open_database(location)) as database, database.writing() as connection:
        yield connection


def turn(name, previous=None, account="a", padding=0, **fields):
    given = {"input": b'["%b in"]' % name.encode(), "output": b'["%b out"]' % name.encode()}
    given |= {"object": b'{"pad":"%b"}' % (b"." * padding)} | fields
    return Turn(id=name, account=account, previous=previous, **given)


def chain(db, names, now=1.0, **fields):
    for previous, name in zip([None, *names], names, strict=False):
        assert space.save(db, [turn(name, previous, **fields)], ROOMY, now)


def rows(db, sql):
    return [tuple(row) for row in db.exec_driver_sql(sql)]


def kept(db):
    """Also checks that each account's total is the sum of its rows."""
    sums = rows(db, "SELECT account, sum(size) FROM responses GROUP BY account")
    assert dict(sums) == dict(rows(db, "SELECT * FROM response_totals WHERE size <> 0"))
    return {name for (name,) in rows(db, "SELECT id FROM responses")}


def history(db, name):
    return msgspec.json.decode(records.read_history(db, name, True))


def sweep(db, oldest):
    transactions = 0
    while account := space.expired_account(db, oldest):
        space.expire(db, account, oldest)
        transactions += 1
    return transactions


def test_a_long_chain_is_stored_once_read_at_once_and_removed_a_little_at_a_time(db):
    names = [f"{n:03}" for n in range(60)]
    chain(db, names)
    assert len(set(rows(db, "SELECT size FROM responses"))) == 1
    statements = []
    event.listen(db, "before_cursor_execute", lambda *given: statements.append(given[2]))
    assert history(db, "059") == [f"{name} {side}" for name in names for side in ("in", "out")]
    assert len(statements) == 1
    assert sweep(db, 2) > 1 and not kept(db)
    assert not any(rows(db, f"SELECT id FROM {table}") for table in TABLES)


def test_an_early_turn_that_is_deleted_or_expires_stays_only_while_a_later_one_needs_it(db):
    chain(db, ["old", "deleted"], now=10)
    for name in ("left", "right"):
        space.save(db, [turn(name, "deleted")], ROOMY, 30)
    endings.remove(db, "a", "deleted", 1, 31)
    sweep(db, 20)
    assert [each.id for each in records.find_all(db, "a", ["old", "deleted", "left"], 20)] == [
        "left"
    ]
    endings.remove(db, "a", "left", 20, 32)
    assert history(db, "right")[::2] == ["old in", "deleted in", "right in"]
    endings.remove(db, "a", "right", 20, 33)
    assert kept(db) == {"old"} and sweep(db, 20) and not kept(db)


def test_a_turn_whose_previous_response_went_meanwhile_keeps_the_conversation_itself(db):
    space.save(db, [turn("late", "gone", earlier=b'["gone in"]')], ROOMY, 1)
    assert history(db, "late") == ["gone in", "late in", "late out"]


def test_a_full_account_loses_its_longest_idle_conversation_and_nobody_else_anything(db):
    chain(db, ["other"], account="b", padding=1000)
    for now, names in enumerate((["live"], ["idle1", "idle2"], ["newer"]), 2):
        chain(db, names, now, padding=1000)
    limit = 4 * (ROW_BYTES + 1100)
    assert space.save(db, [turn("next", "live", padding=1000)], limit, 9)
    assert kept(db) == {"other", "live", "next", "idle1", "newer"}
    with pytest.raises(RequestError, match="max_size"):
        space.check_size(turn("long", earlier=b"." * limit), limit)


async def test_responses_that_end_together_share_a_transaction(location):
    with closing(open_database(location)) as database:
        storage, commits = Storage(database, ResponseSettings()), []
        await storage.save(turn("root"), 60)
        event.listen(database._engine, "commit", commits.append)
        await asyncio.gather(*(storage.save(turn(str(n), "root"), 60) for n in range(50)))
        assert len(commits) == 1
        with database.writing() as db:
            assert len(kept(db)) == 51 and history(db, "7")[::2] == ["root in", "7 in"]
            assert sweep(db, 1e12) and not kept(db)


def submit(db, name, now=1, **settings):
    own = turn(name, output=b"[]", object=b'{"status":"queued"}', job=b"job")
    opening = Step(0, 2, b"frames", b"")
    assert runs.submit(db, own, LANE, opening, ResponseSettings(**settings), now)


def progress(number, tokens):
    price = Price(input=Decimal(1), output=Decimal(2))
    entry = Entry("r", 0, Caller("a"), "m", "sync", "aborted", price, Usage(5, 0, tokens))
    return Progress(Step(number, 2 + number, b"frames", b"tokens"), msgspec.json.encode(entry))


def bills(db):
    return rows(db, "SELECT outcome, output_tokens, output_price FROM usage")


def test_only_the_newest_lease_adds_steps_or_ends_a_response_and_repeats_change_nothing(db):
    submit(db, "r")
    (frozen,) = runs.claim(db, LANE, 8, LEASE, 1)
    for _ in range(2):
        assert runs.advance(db, {frozen: progress(1, 3)}, LEASE, 2) == {frozen}
    assert not runs.claim(db, LANE, 8, LEASE, 10)
    (heir,) = runs.claim(db, LANE, 8, LEASE, 12)
    assert not runs.advance(db, {frozen: progress(2, 99)}, LEASE, 13)
    for claim, tokens in (frozen, 99), (heir, 7), (heir, 7):
        step, bill = progress(2, tokens)
        ending = endings.Ending(step, b"{}", b"[]", msgspec.json.decode(bill, type=Entry))
        endings.finish(db, claim, ending, 14)
    endings.cancel(db, "a", "r", 1, 15)
    assert bills(db) == [("aborted", 7, "2")] and len(runs.read_run(db, "r")[1]) == 3
    assert kept(db) == {"r"} and records.read_object(db, "r") == b"{}"


def test_a_response_that_keeps_crashing_routers_is_isolated_then_given_up_for_free(db):
    submit(db, "r")
    (first,) = runs.claim(db, LANE, 8, LEASE, now := 1)
    runs.advance(db, {first: progress(1, 3)}, LEASE, now)
    lanes = []
    while not endings.lost_cause(db, now := now + 2 * LEASE):
        lanes += runs.waiting_lanes(db, now)
        drained = runs.claim(db, lanes[-1], 1, LEASE, now)
        runs.release(db, drained, now)  # which uses no try
        assert runs.claim(db, lanes[-1], 1, LEASE, now)
    assert lanes == [LANE] + [SUSPECTS] * (MAX_TRIES - 2)
    endings.give_up(db, "a", now)
    assert b"5 routers were lost" in records.read_object(db, "r")
    assert bills(db) == [("failed", 3, "0")]


def test_unfinished_responses_are_limited_and_never_make_way(db):
    submit(db, "first")
    for settings in {"max_size": ROW_BYTES + 100}, {"max_background": 1}:
        with pytest.raises(RequestError) as refusal:
            submit(db, "second", **settings)
        assert refusal.value.problem is Problem.QUEUE_FULL
    assert not sweep(db, 1e12) and "first" in kept(db)
    endings.give_up(db, "a", 86_402)
    assert b"for a day" in records.read_object(db, "first") and not bills(db)
