"""The dispatcher under overload, with workers that only report the loads that a test gives them."""

from itertools import count

import pytest
from msgspec.structs import replace

from baton.deadlines import PromptQueue
from baton.messages import Accepted, Frame, Submit
from baton.specs import Failover, Targets
from router.chat.replies.output_processor import OutputProcessor
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.pressure import pressures
from router.dispatch.request_state import ModelRouting, RequestState
from router.dispatch.token_log import TokenLog
from router.errors import Problem
from router.placement.cost import CostModel
from router.placement.view import in_role
from tests.support.submits import make_submit, prompt
from tests.support.views import view

# 2 ms for each of 2,000 tokens is twice the TTFT target.
LATE = {
    "queued_tokens": 2000,
    "queued_prompts": 2,
    "queue": PromptQueue(late_seconds=4, longest_late=2),
}
# Its steps take 48 of the target's 50 ms, and it has ten more requests that are ready to start.
FULL = {"decodes": 19, "running": 19, "queue": PromptQueue(ready=[2e-3] * 10)}


class Router:
    def __init__(self, max_waiting=1000, **targets):
        self.routing = ModelRouting("m", "", CostModel(Targets(**targets)), Failover(), max_waiting)
        self.dispatcher, self.worker = Dispatcher("router", [self.routing]), view("d")
        self.idle, self.now, self.numbers = self.worker.load, 0.0, count()
        self.report()

    def report(self, **load):
        accepted = [Accepted(name, 0) for name in self.worker.unanswered]
        self.dispatcher.receive(
            self.worker, Frame(accepted, None, replace(self.idle, **load)), self.now
        )

    def ask(self, tokens=100, account="", groups="g", timeout=None, **fields):
        number = next(self.numbers)
        submit = make_submit(str(number), prompt(tokens, number), **fields)
        log = TokenLog(submit, [OutputProcessor(lambda _: b"")])
        state = RequestState(
            submit=submit,
            log=log,
            routing=self.routing,
            account=account,
            groups=frozenset(groups),
            timeout=timeout,
        )
        self.dispatcher.start(state, self.now)
        return state

    def tick(self, seconds=0.25):
        """Returns the requests that are sent."""
        self.dispatcher.take()
        self.dispatcher.tick(now := self.now + seconds)
        self.now = now
        return [c.request for _, c in self.dispatcher.take()[0] if isinstance(c, Submit)]


def is_held(state):
    return not (state.attempt_count or state.log.ended)


def test_a_late_request_waits_in_the_router_while_the_worker_has_enough_late_ones():
    router = Router(inter_token=0.05)
    router.report(**FULL)
    first, second = router.ask(), router.ask()
    assert router.tick() == []
    router.report(**LATE)
    assert router.tick(3) == []
    assert not is_held(router.ask()), "one that is on time passes them"
    router.report()
    assert router.tick() == [first.id, second.id]


def test_a_long_prompt_with_time_to_spare_waits_for_a_worker_that_has_no_other():
    router = Router()
    router.report(queued_tokens=1500, queued_prompts=1)
    long = router.ask(3000)
    assert router.tick() == []
    router.report()
    assert router.tick() == [long.id]


def test_no_request_waits_for_a_default_target_or_one_that_no_step_can_meet():
    for target in None, 0.005:
        router = Router(inter_token=target)
        router.report(decodes=40, running=40)
        assert not is_held(router.ask())


def test_requests_that_are_on_time_cannot_starve_one_that_is_overdue():
    router, busy = Router(inter_token=0.05), LATE | {"queue": PromptQueue(late_seconds=1)}
    router.report(**FULL)
    overdue = router.ask()
    router.report(**busy | {"queued_tokens": 500})
    assert router.tick(20) == []
    for _ in range(3):
        assert router.tick() == []
        assert not is_held(router.ask(10))
        router.report(**busy | {"queued_tokens": 500})
    assert router.tick() == [overdue.id]


def crowded():
    """A late request, and a worker that has room for two more of the 19 streams that fit."""
    router = Router(inter_token=0.05)
    router.ask()
    router.tick(10)
    router.report(**FULL)
    late = router.ask()
    router.tick(3)
    router.report(decodes=16, running=16)
    return router, late


def test_a_late_request_leaves_the_last_room_for_streams_to_new_ones_for_half_its_time():
    router, late = crowded()
    while is_held(late):
        assert not is_held(router.ask())
        router.report(decodes=16, running=16)
        router.tick(1)
    assert router.now - late.arrived == 60
    assert not late.log.ended


def test_a_late_request_takes_the_last_room_once_new_ones_have_stopped_coming():
    router, late = crowded()
    assert not is_held(router.ask())
    router.report(decodes=16, running=16)
    assert router.tick() == []
    assert router.tick(6) == [late.id]


def test_a_late_request_that_no_other_has_followed_takes_the_last_room():
    router, late = crowded()
    assert router.tick() == [late.id]


def test_no_request_is_held_past_the_deadline_and_new_ones_are_refused_before():
    router = Router(inter_token=0.05, deadline=20)
    router.report(**FULL)
    first = router.ask()
    router.tick(17)
    assert is_held(first)
    assert router.ask().log.error.problem is Problem.BUSY
    router.tick(4)
    assert first.log.error.problem is Problem.BUSY


def test_a_flood_does_not_hold_back_another_account():
    router = Router(inter_token=0.05)
    router.report(**FULL)
    assert all(is_held(router.ask(account="flood")) for _ in range(10))
    assert not is_held(router.ask(account="other"))


def test_held_requests_count_towards_the_queues_limit_until_they_leave():
    router = Router(max_waiting=2, inter_token=0.05)
    router.report(**FULL)
    first, _, refused = (router.ask() for _ in range(3))
    assert refused.log.error.problem is Problem.BUSY
    for state in first, refused:
        router.dispatcher.close(state.id)
    assert is_held(router.ask())
    router.report()
    assert first.id not in router.tick()


def test_background_requests_and_those_that_may_not_queue_are_never_held():
    router = Router(inter_token=0.05)
    router.report(**FULL)
    assert not is_held(router.ask(is_background=True))
    assert not is_held(router.ask(may_queue=False))


def test_a_held_request_is_refused_once_its_own_timeout_has_passed():
    router = Router(inter_token=0.05)
    router.report(**FULL)
    state = router.ask(timeout=10)
    router.tick(9)
    assert is_held(state)
    router.tick(2)
    assert state.log.error.problem is Problem.BUSY


def test_the_requests_of_another_pool_of_workers_fill_no_queue():
    router = Router(max_waiting=2, inter_token=0.05)
    router.report(**FULL)
    assert all(is_held(router.ask(groups=groups)) for groups in ("g", "g", "gh", "gh"))


@pytest.mark.parametrize(("load", "targets"), [({}, {}), (FULL, {"inter_token": 0.05})])
def test_the_autoscaler_counts_held_requests(load, targets):
    def need(count):
        router = Router(**targets)
        router.report(**load)
        assert sum(is_held(router.ask(300)) for _ in range(count)) > count / 2
        assert router.dispatcher.needs_worker
        views, holding = [router.worker], router.dispatcher.holding
        return pressures(router.routing, {"g": "decode"}, views, set(), holding)[0].need

    assert need(100) > 2 * need(20)


def test_an_idle_worker_takes_a_long_prompt_under_the_tightest_targets():
    assert Router(ttft=1, ttft_multiple=1, deadline=1).ask(8000).attempt_count == 1


@pytest.mark.parametrize(("role", "streams"), [("decode", 1), ("prefill", 0)])
def test_a_held_stream_counts_only_for_a_group_on_which_it_may_decode(role, streams):
    router = Router(inter_token=0.05)
    router.report(**FULL)
    router.ask(groups=["g", in_role("auto", role)])
    assert router.dispatcher.holding.backlog(router.routing, "auto").streams == streams
