"""When a warm-up is sent, and when it is given up."""

import pytest
from msgspec.structs import replace

from baton.messages import Abort, Frame, GpuUse, Load, Prefilled, Refused
from baton.specs import Failover, Targets
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.request_state import ModelRouting, RequestState
from router.dispatch.token_log import TokenLog
from router.dispatch.warm_ups import WarmUps
from router.placement.cost import CostModel
from tests.support.fake_engine import Engine
from tests.support.submits import make_submit, prompt
from tests.support.views import view

TOKENS = prompt(160)
SUBMIT = make_submit("w", TOKENS, 0, is_background=True, is_warm_up=True)


class Router:
    def __init__(self, held=2, **load):
        self.routing = ModelRouting("m", "", CostModel(Targets()), Failover(), 1)
        self.dispatcher = Dispatcher("r", [self.routing])
        self.worker, self.other = view("d0", SUBMIT.hashes[:held], **load), view("d1")
        self.dispatcher.workers |= {"d0": self.worker, "d1": self.other}
        self.warm_ups = WarmUps(self.dispatcher)

    def start(self, name="w"):
        self.warm_ups.start(self.routing, self.worker, replace(SUBMIT, request=name), 0)
        self.worker.answered(name)
        self.worker.load.background = Load(running=1)
        return self.sent()

    def sent(self):
        return [command for _, command in self.dispatcher.take()[0]]

    def request(self, tokens):
        submit = make_submit("next", tokens)
        fields = {"routing": self.routing, "account": "", "groups": frozenset()}
        return RequestState(
            submit=submit, log=TokenLog(submit, []), hashes={b"f": submit.hashes}, **fields
        )

    @property
    def counts(self):
        return {label: count for (_, label), count in self.routing.counters.counts.items()}


@pytest.mark.parametrize(
    ("notice", "outcome"), [(Prefilled("w"), "completed"), (Refused("w", "busy"), "dropped")]
)
def test_it_runs_to_its_end_and_is_no_demand_for_workers(notice, outcome):
    router = Router(gpu=GpuUse(1, 0, 1))  # a GPU still reads as busy just after a reply
    assert router.start() == [replace(SUBMIT, found_blocks=2)]
    router.warm_ups.tick(1)
    assert not router.dispatcher.take_wanted()
    router.warm_ups.receive(Frame([notice], None, Load()), 1)
    router.warm_ups.tick(1000)
    assert (router.sent(), router.counts) == ([], {outcome: 1})


def test_a_few_blocks_are_left_to_the_next_turn():
    router = Router(held=7)
    assert (router.start(), router.counts) == ([], {})


@pytest.mark.parametrize(
    "load",
    [{"running": 60}, {"queued_tokens": 1000}, {"blocks_in_use": 900}, {"is_draining": True}],
)
def test_a_busy_or_draining_worker_gets_none_and_loses_those_that_it_has(load):
    router = Router(**load)
    assert (router.start(), router.counts) == ([], {"dropped": 1})
    router = Router()
    router.start()
    router.worker.load = replace(router.worker.load, **load)
    router.warm_ups.tick(1)
    assert (router.sent(), router.counts) == ([Abort("w")], {"dropped": 1})


def test_a_worker_has_them_in_at_most_a_quarter_of_its_slots():
    router = Router()
    assert sum(len(router.start(f"w{index}")) for index in range(20)) == 16


@pytest.mark.parametrize("cause", ["lost", "dropped by the worker", "old"])
def test_none_is_kept_for_ever(cause):
    router = Router()
    router.start()
    if cause == "lost":
        del router.dispatcher.workers["d0"]
    elif cause != "old":
        router.worker.load.background = None
    router.warm_ups.tick(301 if cause == "old" else 1)
    assert router.counts == {"dropped": 1}


def test_the_next_turn_stops_it_and_another_chat_with_its_prefix_does_not():
    router = Router()
    router.start()
    router.warm_ups.yield_to(router.request(TOKENS[:40] + prompt(160, 1)))
    assert not router.sent()
    router.warm_ups.yield_to(router.request(TOKENS + prompt(20)))
    assert (router.sent(), router.counts) == ([Abort("w")], {"overtaken": 1})


def test_a_next_turn_that_another_router_has_placed_stops_it_too():
    router = Router()
    router.start()
    router.other.sent(make_submit("next", TOKENS + prompt(20)))
    router.warm_ups.tick(1)
    assert (router.sent(), router.start("late")) == ([Abort("w")], [])
    assert router.counts == {"overtaken": 2}


@pytest.mark.parametrize("slots", [0, 8])
def test_a_batch_items_blocks_are_evicted_before_a_warm_ups(slots):
    engine = Engine(blocks=20, slots=slots)
    warm_up = make_submit("w", TOKENS[:128], 0, is_background=True, is_warm_up=True)
    item = make_submit("item", prompt(128, 1), 0, is_background=True)
    for submit in (warm_up, item, make_submit("chat", prompt(140, 2))):
        engine.scheduler.submit(submit)
        engine.finish()
    assert [engine.scheduler.count_usable(each.hashes) for each in (warm_up, item)] == [
        8,
        0 if slots else 3,
    ]
