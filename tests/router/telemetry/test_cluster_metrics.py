from router.dispatch.counters import UNDER_WAY
from router.telemetry.counter_store import LIVE_SECONDS, VACANT_SECONDS, Seats
from tests.support.rig import MemoryDirectory

DONE, OPEN, START = ("m", "requests", "completed"), ("m", UNDER_WAY, "placed"), 1e9


def test_requests_under_way_add_up_over_live_routers_and_end_with_a_dead_one():
    directory = MemoryDirectory()
    frozen, steady = Seats(directory), Seats(directory)
    frozen.publish({DONE: 5, OPEN: 3}, START)
    assert steady.totals({OPEN: 1}, START).counts == {DONE: 5, OPEN: 4}
    assert steady.totals({OPEN: 1}, START + LIVE_SECONDS).counts == {DONE: 5, OPEN: 1}

    later = START + VACANT_SECONDS + 1
    steady.publish({}, later)
    assert Seats(directory).totals({}, later).counts == {DONE: 5}  # it has taken the frozen seat
    assert frozen.totals({DONE: 6, OPEN: 2}, later).counts == {DONE: 6, OPEN: 2}
