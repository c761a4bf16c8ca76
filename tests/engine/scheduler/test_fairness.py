"""How the scheduler shares steps: background with interactive requests, and between accounts."""

from types import SimpleNamespace

from baton.rates import Rates
from decode.policy import DecodePolicy
from engine.scheduler.background import BackgroundBudget
from engine.scheduler.block_pool import BlockPool
from engine.scheduler.calibration import Calibration
from engine.scheduler.plan import Sampled
from engine.scheduler.scheduler import Scheduler
from tests.support.submits import make_submit, prompt

RATES = Rates(seconds_per_step=0.02, seconds_per_token=0.001, seconds_per_decode=0.001)


class Steps:
    def __init__(self, max_running=32):
        self.budget = BackgroundBudget(Calibration(RATES))
        policy = DecodePolicy(256, max_running, 100)
        self.scheduler = Scheduler(BlockPool(1024), policy, budget=self.budget)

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
