from collections import Counter

import pytest

from router.thread_pool.turns import TICK, Job, Turns


def play(turns, ticks, each_tick=lambda now: None, senior=False):
    """Runs endless jobs, and returns each account's share of the ticks."""
    ran = Counter()
    for tick in range(1, ticks + 1):
        turns.advance(now := tick * TICK)
        each_tick(now)
        turns.plan(now if senior else float("-inf"))
        for job in turns.started:
            job.is_paused = not job.may_run
            ran[job.account] += job.may_run / ticks
    return ran


def with_long_jobs(*accounts):
    turns = Turns(2)
    for account in accounts:
        turns.add(Job(account, 0, is_long=True))
    return turns


def test_accounts_get_equal_time_however_many_jobs_they_have_and_one_job_runs_at_once():
    turns = with_long_jobs(*"a" * 50, "b")
    ran = play(turns, 2000)
    assert [job.account for job in turns.started] == ["a", "a", "b"]
    assert ran == pytest.approx({"a": 0.5, "b": 0.5}, abs=0.01)


@pytest.mark.parametrize(("account", "share"), [("light", 0.25), ("heavy", 1)])
def test_a_long_job_leaves_the_cores_to_other_accounts_first_tokens(account, share):
    turns = with_long_jobs("heavy")

    def serve(now):
        turns.add(job := Job(account, 0))
        assert job in turns.plan()
        turns.remove(job)

    assert play(turns, 2000, serve)["heavy"] == pytest.approx(share, abs=0.02)


def test_a_batch_item_leaves_the_cores_to_interactive_requests():
    assert play(with_long_jobs("a"), 2000, senior=True)["a"] == pytest.approx(0.25, abs=0.02)


def test_a_small_job_passes_larger_ones_but_not_for_ever():
    turns, large, small, late = Turns(1), Job("a", 1 << 20), Job("a", 100), Job("a", 100)
    for now, job in enumerate((large, small, late), 1):
        turns.advance(now / 5)
        turns.add(job)
    for expected in (small, large, late):
        assert turns.plan() == [expected]
        turns.remove(expected)


def test_an_idle_account_is_forgotten():
    turns = with_long_jobs("a")
    play(turns, 100)
    turns.remove(turns.started[0])
    turns.advance(10)
    assert not turns._accounts


@pytest.mark.parametrize(("has_spare_cores", "share"), [(False, 0.25), (True, 1)])
def test_a_helper_is_held_back_only_if_cores_are_few(has_spare_cores, share):
    turns = Turns(2, has_spare_cores=has_spare_cores)
    turns.add(Job("a", 0, is_long=True, is_in_helper=True))
    assert play(turns, 2000, senior=True)["a"] == pytest.approx(share, abs=0.02)


def test_a_flood_of_cheap_jobs_is_held_back_like_a_long_one():
    turns, ran = Turns(1), []

    def flood(now):
        for job in [job for job in turns.started if job.used]:
            turns.remove(job)
            ran.append(job)
        turns.add(Job("heavy", 0))
        if round(now / TICK) % 10 == 0:
            turns.add(light := Job("light", 0))
            turns.plan()
            turns.remove(light)

    play(turns, 1000, flood)
    assert len(ran) == pytest.approx(250, abs=30)
