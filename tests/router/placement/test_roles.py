import pytest
from msgspec.structs import replace

from baton.specs import Targets
from router.placement.cost import CostModel
from router.placement.roles import Backlog, RoleBalancer
from tests.support.views import RATES, view

TICK = 0.25


class Group:
    """Eight auto workers, whose streams and prompts are spread evenly over those in the role."""

    def __init__(self, names=tuple(f"a{n}" for n in range(8)), routers=1, **options):
        self.workers = [view(name, **options) for name in names]
        self.balancers = [RoleBalancer() for _ in range(routers)]
        self.costs, self.now, self.changes = CostModel(Targets(inter_token=0.05)), 0.0, 0

    def having(self, role):
        return [w for w in self.workers if w.role == role and not w.load.is_draining]

    def run(self, seconds, tokens=0, prompt_seconds=0.0):
        """Takes the load of each second, and returns the number of prefill workers.

        A worker makes 400 tokens a second at the ITL target, with 20 streams.
        """
        for _ in range(int(seconds / TICK)):
            self.now += TICK
            for worker in self.workers:
                rate = min(tokens / max(len(self.having("decode")), 1), 400) * (
                    worker.role == "decode"
                )
                own = round(rate * RATES.seconds_per_step / (1 - rate * RATES.seconds_per_decode))
                worker.load = replace(worker.load, decodes=own, running=own)
            for worker in (computing := self.having("prefill") or self.workers):
                worker.load.prompt_seconds += prompt_seconds * TICK / len(computing)
            held = Backlog(streams=10) if tokens > 400 * len(self.having("decode")) else Backlog()
            decided = [b.changes(self.workers, self.costs, held, self.now) for b in self.balancers]
            assert all(each == decided[0] for each in decided)
            for worker, role in decided[0]:
                worker.load.role, self.changes = role, self.changes + 1
        return len(self.having("prefill"))


def test_roles_follow_the_mix_within_seconds_and_then_stay():
    group = Group(routers=2)
    assert group.run(1) == 4
    assert group.run(15, prompt_seconds=6.5) == 7
    assert group.run(30, tokens=2500) == 1
    changes = group.changes
    assert (group.run(60, tokens=2500), group.changes) == (1, changes)


def test_streams_keep_the_workers_that_they_need_however_many_prompts_wait():
    group = Group()
    assert group.run(60, tokens=1150, prompt_seconds=7) == 5
    assert group.run(5, tokens=1500, prompt_seconds=5) == 4


@pytest.mark.parametrize(("tokens", "prefill"), [(0, 1), (200, 1), (500, 0)])
def test_two_workers_both_decode_only_if_one_is_too_few(tokens, prefill):
    assert Group(["a0", "a1"]).run(60, tokens, prompt_seconds=0.3) == prefill


@pytest.mark.parametrize(("target", "prefill"), [(0.012, 1), (0.05, 0), (None, 0)])
def test_a_worker_stays_on_prefill_only_if_streams_would_leave_prompts_no_time(target, prefill):
    group = Group(["a0", "a1"])
    group.costs.targets, group.costs.traffic.work = Targets(inter_token=target), 5
    assert group.run(60, 500, prompt_seconds=0.3) == prefill


def test_a_lone_worker_decodes():
    assert Group(["a0"]).run(30, prompt_seconds=1) == 0


def test_the_last_decode_worker_is_replaced_at_once_when_it_drains():
    group = Group(["a0", "a1", "a2"])
    assert group.run(30, prompt_seconds=3) == 2
    group.having("decode")[0].load.is_draining = True
    assert group.run(TICK, prompt_seconds=3) == 1


def test_workers_that_step_together_change_together():
    group = Group()
    for number, worker in enumerate(group.workers):
        worker.info = replace(worker.info, lockstep=f"replica {number % 2}")
    assert group.run(30, prompt_seconds=7) == 4
    assert {worker.info.lockstep for worker in group.having("prefill")} == {"replica 1"}


@pytest.mark.parametrize(("target", "prefill"), [(0.05, 2), (0.015, 1)])
def test_decode_gets_more_room_where_a_worker_has_time_for_only_a_few_streams(target, prefill):
    group = Group([f"a{n}" for n in range(4)])
    group.costs = CostModel(Targets(inter_token=target))
    assert group.run(60, tokens=130, prompt_seconds=0.9) == prefill
