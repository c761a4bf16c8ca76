from hypothesis import given
from hypothesis import strategies as st

from router.telemetry.counter_store import LIVE_SECONDS, VACANT_SECONDS, Seats
from tests.support.rig import MemoryDirectory

KEY, START = ("m", "requests", "completed"), 1e9
ACTIONS = st.sampled_from(["count", "publish", "scrape", "leave", "die", "wait"])


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 2)), max_size=60))
def test_the_sum_is_all_that_was_published_whoever_dies_leaves_or_is_taken_for_dead(steps):
    directory, now, gone = MemoryDirectory(), START, 0
    routers, counted, published = [Seats(directory) for _ in range(3)], [0] * 3, [0] * 3
    for action, i in steps:
        counted[i] += action == "count"
        now += (action == "wait") * (VACANT_SECONDS + 1)  # all are frozen meanwhile
        if action in ("publish", "scrape", "leave"):
            routers[i].publish({KEY: counted[i]}, now, is_leaving=action == "leave")
            published[i] = counted[i]
        if action == "scrape":
            assert routers[i].totals({KEY: counted[i]}, now).counts[KEY] == gone + sum(published)
        if action in ("leave", "die"):
            gone += published[i]
            routers[i], counted[i], published[i] = Seats(directory), 0, 0


def test_dead_routers_leave_no_more_seats_than_were_needed_at_once():
    directory = MemoryDirectory()
    steady = Seats(directory)
    for number in range(1, 50):
        now = START + number * (VACANT_SECONDS + 1)
        steady.publish({}, now)
        totals = Seats(directory).totals({KEY: 1}, now)
        assert (totals.counts, totals.routers, totals.is_first) == ({KEY: number}, 2, False)
    assert len(directory.seats()) == 2
    assert totals.since == START + VACANT_SECONDS + 1
    assert steady.totals({}, now + LIVE_SECONDS)[2:] == (1, True)


def test_of_two_routers_that_want_one_seat_only_one_inherits_its_counts():
    directory = MemoryDirectory()
    Seats(directory).publish({KEY: 5}, START, is_leaving=True)
    post = directory.post

    def overtaken(*arguments, **options):
        directory.post = post
        Seats(directory).publish({KEY: 1}, START)
        return post(*arguments, **options)

    directory.post = overtaken
    assert Seats(directory).totals({KEY: 2}, START)[::2] == ({KEY: 8}, 2)
