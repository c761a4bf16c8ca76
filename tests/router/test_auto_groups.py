"""What routers make of auto groups, apart from placement: pools, pins, demand and metrics."""

import pytest
from msgspec.structs import replace

from baton.specs import Failover
from router.accounts.pools import Pools
from router.dispatch.pressure import pressures
from router.dispatch.request_state import ModelRouting
from router.errors import RequestError
from router.placement.cost import CostModel
from router.placement.pins import Pin
from router.placement.plans import PlacementRequest
from router.telemetry.metrics import fleet_metrics
from tests.support.rig import group
from tests.support.views import view

ROUTING = ModelRouting("m", "", CostModel(), Failover(), 0)
PROMPTS = {"running": 1, "queued_prompts": 1, "queued_tokens": 5000}


def member(name, group="auto", kind="auto", **load):
    """Its role is prefill if `name` begins with p."""
    worker = view(name, **load)
    worker.load.role = worker.info.role
    worker.info = replace(worker.info, group=group, role=kind)
    return worker


@pytest.mark.parametrize(
    ("own", "used", "decoders"),
    [
        ("decode", {"p", "own"}, {"acme"}),
        ("prefill", {"d", "own"}, {"auto"}),
        ("auto", {"own"}, {"acme"}),
    ],
)
def test_an_account_uses_a_shared_auto_group_only_in_the_role_it_lacks(tiny, own, used, decoders):
    pools = Pools([group(tiny, "auto"), group(tiny, own, name="acme", accounts=["acme"])])
    workers = [member("p"), member("d"), member("own", "acme", own)]
    assert {worker.id for worker in ROUTING.workers_of(workers, pools.groups("acme"))} == used
    assert ROUTING.workers_of(workers, pools.groups("other")) == workers[:2]
    assert (pools.decoders("acme"), pools.decoders("other")) == (decoders, {"auto"})


def test_an_auto_worker_can_be_pinned_to_either_job_but_not_to_both():
    workers = {name: member(name) for name in "pd"}
    assert Pin(decode="p", prefill="d").groups(workers, "m") == {"auto"}
    with pytest.raises(RequestError, match="send `local`"):
        Pin(decode="d", prefill="d").groups(workers, "m")


def test_an_auto_groups_need_is_that_of_both_fixed_groups():
    loads = {"p": PROMPTS, "d": {"decodes": 30}}
    fixed = {"p": "prefill", "d": "decode"}
    apart = [member(name, name, fixed[name], **load) for name, load in loads.items()]
    needs = [pressure.need for pressure in pressures(ROUTING, fixed, apart, set())]
    together = [member(name, **load) for name, load in loads.items()]
    (found,) = pressures(ROUTING, {"auto": "auto"}, together, set())
    assert all(needs) and (found.workers, found.need) == (2, pytest.approx(sum(needs)))


def test_a_sleeping_auto_group_is_woken_by_the_work_that_it_would_do(tiny):
    pools = Pools([group(tiny, "auto"), group(tiny, "decode", name="acme", accounts=["acme"])])

    def pressure(account, **load):
        own, wanted = member("d", "acme", "decode", **load), {("m", pools.groups(account))}
        (found,) = pressures(ROUTING, {"auto": "auto"}, [own], wanted)
        return found.is_wanted, found.need

    assert pressure("other") == (True, 0)
    assert pressure("acme", decodes=30) == (False, 0)
    assert pressure("acme", **PROMPTS) == (False, 1)


def test_batch_items_decode_on_auto_workers_in_either_role():
    def decoders(**kind):
        request = PlacementRequest(100, {b"f": []}, **kind)
        plans = ROUTING.costs.estimates(request, [member("p"), member("d")], 0)
        return {plan.placement.decode.id for plan in plans}

    assert (decoders(), decoders(is_background=True)) == ({"d"}, {"p", "d"})


def test_a_change_of_role_is_counted_and_splits_no_series():
    worker = member("d")

    def points():
        return {metric.name: metric.points for metric in fleet_metrics([worker], [], ["m"], 1)}

    before = points()
    worker.load.role, worker.load.role_changes = "prefill", 1
    after = points()
    changed = {name for name in after if after[name] != before[name]}
    assert changed == {"baton.workers", "baton.role_changes"}
    assert [labels["role"] for labels, count in after["baton.workers"] if count] == ["prefill"]
    assert after["baton.role_changes"] == [(before["baton.role_changes"][0][0], 1)]
