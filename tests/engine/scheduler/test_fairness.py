"""How the scheduler shares steps: background with interactive requests, and between accounts."""

from collections import Counter
from types import SimpleNamespace

import pytest

from baton.pauses import PauseBound
from baton.rates import Rates
from decode.policy import DecodePolicy
from engine.scheduler.background import BackgroundBudget
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.plan import Sampled
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.step_limit import StepLimit
from tests.support.fake_engine import Engine, Matcher, expected_output
from tests.support.submits import make_submit, prompt

RATES = Rates(seconds_per_step=0.02, seconds_per_token=0.001, seconds_per_decode=0.001)


class Steps:
    def __init__(self, max_running=32, rates=None):
        self.budget = BackgroundBudget(Calibration(RATES))
        policy = DecodePolicy(256, max_running, 100)
        limit = StepLimit(Calibration(rates or Rates()), PauseBound())
        self.scheduler = Scheduler(BlockPool(1024), policy, budget=self.budget, limit=limit)

    def submit(self, name, tokens=1, max_tokens=99, **rest):
        """A request whose name starts with "b" is a background request."""
        given = make_submit(
            name, prompt(tokens, name), max_tokens, is_background=name[0] == "b", **rest
        )
        assert self.scheduler.submit(given)

    def next(self):
        """Runs one step, and returns how many tokens each request got."""
        plan = self.scheduler.plan()
        if plan.spans:
            self.scheduler.commit(
                plan, [Sampled([1] if span.sample else []) for span in plan.spans]
            )
        pairs = zip(plan.owners, plan.spans, strict=True)
        return {owner.submit.request: len(span.tokens) for (owner, _), span in pairs}


def test_background_work_never_joins_a_prefill_and_joins_decodes_only_when_starved():
    steps = Steps()
    steps.submit("bulk", 2000)
    assert steps.next() == {"bulk": 256}
    steps.submit("user", 200)
    assert steps.next() == {"user": 200}
    assert steps.next() == {"user": 1}
    steps.budget.tick(10, has_interactive=True)
    assert steps.next() == {"user": 1, "bulk": 1}
    steps.submit("user 2", 100)
    assert steps.next() == {"user": 1, "user 2": 100}


def test_steps_stay_short_until_interactive_requests_have_been_absent_a_while():
    steps = Steps()
    steps.submit("user", 200, 1)
    steps.submit("bulk", 2000)
    steps.next()
    assert 25 <= steps.next()["bulk"] <= 35, "15% of a usual prompt"
    steps.budget.tick(10, has_interactive=False)
    assert steps.next() == {"bulk": 256}
    steps.budget.is_contended = True
    assert steps.next() == {}
    steps.budget.tick(10, has_interactive=False)
    assert [bool(steps.next()) for _ in range(2)] == [True, False], "it still gets a little"


def test_a_background_request_that_cannot_fit_lets_others_pass():
    steps = Steps()
    steps.submit("user", 1000, 10)
    steps.submit("big", 16_000)
    steps.submit("brief")
    assert {name for _ in range(8) for name in steps.next()} == {"user", "brief"}
    assert steps.scheduler.load().background.waiting == 0
    assert "big" in {name for _ in range(8) for name in steps.next()}


def test_an_interactive_image_waits_for_at_most_one_background_image():
    def opened():
        slots = steps.scheduler.plan().images
        waiting.extend(slots)
        return [slot.request for slot in slots]

    steps, waiting = Steps(), []
    images = [SimpleNamespace(start=start, length=4) for start in (0, 4)]
    for name in ("b1", "b2"):
        steps.submit(name, 9, images=images)
    assert [opened(), opened()] == [["b1"], []]
    steps.submit("user", 9, images=images)
    assert opened() == ["user"] * 2
    for slot in waiting:
        slot.embeddings = "encoded"
    steps.budget.record_encoding(0.1)
    assert opened() == []
    steps.budget.tick(2, has_interactive=True)
    assert opened() == ["b1"]


def test_accounts_are_admitted_round_robin():
    steps = Steps(max_running=1)
    for name in ("x1", "x2", "x3", "y1", "y2", "z1"):
        steps.submit(name, max_tokens=1, root=name[0].encode() * 16)
    assert [name for _ in range(6) for name in steps.next()] == ["x1", "y1", "z1", "x2", "y2", "x3"]


def test_an_account_that_fills_the_batch_gives_way_until_the_shares_are_equal():
    def step():
        engine.run(plan := engine.scheduler.plan())
        return Counter(owner.submit.request[0] for owner, _ in plan.owners)

    def submit(name, choices):
        salt = name.encode() * 8
        submits.append(make_submit(name, [7], 20, root=salt, owner=salt[:1], choices=choices))
        assert engine.scheduler.submit(submits[-1])

    engine, submits = Engine(max_running=8), []
    for name in ("x1", "x2", "x3"):
        submit(name, 6)
    assert step() == {"x": 8}
    submit("y1", 1)
    assert step() == {"x": 7, "y": 1}
    for name in ("y2", "y3", "z1"):
        submit(name, 3)
    assert [sorted(step().values()) for _ in range(3)] == [[2, 3, 3]] * 3
    assert engine.scheduler.load().preemptions == 5
    outputs = engine.finish().outputs()
    for given in submits:
        for choice in range(given.choices):
            assert outputs[given.request, choice] == expected_output(given, choice)


def test_beside_other_accounts_only_a_few_slow_grammars_join_a_step_and_they_take_turns():
    def step():
        scheduler.commit(plan := scheduler.plan(), [Sampled([1]) for _ in plan.spans])
        return [owner.choice for owner, _ in plan.owners if owner.matcher]

    limit = StepLimit(Calibration(RATES), PauseBound())
    scheduler = Scheduler(BlockPool(64), DecodePolicy(256, 160, 100), limit=limit)
    matchers = [Matcher() for _ in range(10)]
    scheduler.submit(make_submit("x", [7], 99, choices=10), matchers)
    scheduler.submit(make_submit("y", [7], 99, owner=b"y"))
    limit.is_shared = True
    assert len(step()) == 10
    for matcher in matchers:
        matcher.is_slow = True
    assert [step(), step()] == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]
    limit.is_resting = True
    assert len(step()) == 5, "they still join another account's step"
    scheduler.abort("y")
    assert not scheduler.plan().spans
    limit.is_shared = False
    assert len(step()) == 10


def test_a_short_prompt_passes_another_accounts_long_one_but_cannot_starve_it():
    steps = Steps()
    steps.submit("long", 4000, 1, owner=b"large")
    steps.submit("own", 20, 1, owner=b"large")
    steps.next()
    for number in range(6):
        steps.submit(f"short {number}", 256, 1, owner=b"small")
    ran = [steps.next() for _ in range(6)]
    assert [next(iter(step)) for step in ran] == [
        name for number in range(3) for name in (f"short {number}", "long")
    ]
    assert not any("own" in step for step in ran)


def shared_steps(max_running=32):
    """A short step has 20 ms of work, which is 20 tokens or decodes. The ITL target is 25 ms."""
    steps = Steps(max_running, Rates(0.002, seconds_per_decode=0.00101, seconds_per_token=0.001))
    steps.scheduler.account_limit.has_several_accounts = True
    return steps


def test_beside_other_accounts_a_long_prompt_takes_short_steps_and_lets_a_short_one_go_alone():
    steps = shared_steps()
    steps.submit("long", 4000, 1, owner=b"large")
    assert steps.next() == {"long": 20}
    steps.submit("short", 100, 1, owner=b"small")
    assert [steps.next(), steps.next()] == [{"short": 100}, {"long": 20}]
    steps.scheduler.account_limit.has_several_accounts = False
    assert steps.next() == {"long": 256}


@pytest.mark.parametrize("size", [10, 60, 250])
def test_the_heaviest_account_keeps_its_share_beside_an_endless_row_of_prompts(size):
    steps, tokens = shared_steps(), Counter()
    steps.submit("long", 10_000, 1, owner=b"large")
    for number in range(30):
        if steps.scheduler.load().queued_prompts < 2:
            steps.submit(f"short {number}", size, 1, owner=b"small")
        for name, count in steps.next().items():
            tokens[name == "long"] += count
    assert tokens[True] > tokens.total() / 3
    assert tokens[False] >= 10 * size


def test_a_resumed_stream_is_not_cut_for_another_accounts_prompt():
    steps = shared_steps()
    steps.submit("resumed", 1000, owner=b"large", outputs={0: [1] * 5})
    steps.submit("short", 100, 1, owner=b"small")
    assert steps.next() == {"resumed": 256}


def test_steps_stay_full_while_several_accounts_could_fill_them():
    steps = shared_steps()
    steps.submit("first", 4000, 1, owner=b"one")
    steps.submit("second", 1000, 1, owner=b"two")
    assert [sum(steps.next().values()) for _ in range(3)] == [256] * 3


def test_an_accounts_large_batch_takes_turns_and_another_accounts_stream_is_in_every_step():
    steps = shared_steps(64)
    for number in range(40):
        steps.submit(f"many {number}", owner=b"large")
    steps.submit("one", owner=b"small")
    ran = [steps.next() for _ in range(6)]
    assert [len(step) for step in ran] == [21] * 6
    assert Counter(name for step in ran for name in step) == {"one": 6} | {
        f"many {number}": 3 for number in range(40)
    }
    steps.submit("new", 10, owner=b"small")
    assert steps.next() == {"one": 1, "new": 10}
