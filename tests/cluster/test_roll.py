from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from baton.errors import SetupError
from baton.specs import Bounds, Price
from cluster import controller
from cluster.launch import Launch
from cluster.roll import Part, Room, plan_roll
from cluster.rollout import Rollout
from cluster.versions import parts_of, router_version
from router.settings import Settings
from tests.support.rig import group


def version(model, name, prefill, decode):
    counts = {"prefill": prefill, "decode": decode}
    return {Part(role + name, group(model, role, device="cuda")): n for role, n in counts.items()}


def roll(old, new, gpus):
    return plan_roll(old, [part.spec for part in old], new, Room(gpus, 0))


def test_with_room_every_replacement_starts_before_anything_stops(tiny):
    old, new = version(tiny, "a", 1, 2), version(tiny, "b", 1, 2)
    stages = roll(old, new, gpus=6)
    assert (stages[0].counts, stages[-1].counts) == (old | new, new)


sizes = st.tuples(st.integers(0, 3), st.integers(1, 3))


@given(before=sizes, after=sizes, spare=st.integers(0, 3), is_new_edition=st.booleans())
def test_a_roll_fits_its_gpus_and_keeps_a_usable_decode_worker_unless_it_says_so(
    tiny, before, after, spare, is_new_edition
):
    other = replace(tiny, max_context=99) if is_new_edition else tiny
    old, new = version(tiny, "a", *before), version(other, "b", *after)
    stages = roll(old, new, gpus := max(sum(before), sum(after)) + spare)
    assert (stages[-1].counts, stages[-1].has_new_routers) == (new, True)
    assert all(sum(stage.counts.values()) <= gpus for stage in stages)
    assert any(stage.outage for stage in stages) == (gpus == 1)
    for stage in stages if gpus > 1 else ():
        edition = (other if stage.has_new_routers else tiny).edition
        usable = (part for part, n in stage.counts.items() if n and part.spec.role == "decode")
        assert edition in {part.spec.model.edition for part in usable}


def launch(spec, **rest):
    fixed = {"host": "", "port": 0, "grpc_port": 0, "routers": 1, "log": "", "scratch": ""}
    return Launch(groups=[spec], settings=Settings(database=""), **fixed | {"gpus": []} | rest)


def test_a_change_replaces_only_the_processes_that_it_concerns(tiny):
    def replaced(spec, **rest):
        old, new = launch(group(tiny, "decode", bounds=Bounds(max=2))), launch(spec, **rest)
        return parts_of(old) != parts_of(new), router_version(old) != router_version(new)

    same = group(tiny, "decode", bounds=Bounds(max=2))
    assert replaced(replace(same, bounds=Bounds(max=5), replicas=3)) == (False, False)
    priced = replace(tiny, price=Price(input=Decimal(1), output=Decimal(2)))
    assert replaced(replace(same, model=priced)) == (False, True)
    assert replaced(replace(same, kv_blocks=9))[0]
    assert replaced(same, epoch=1) == (True, True)


def test_a_roll_that_needs_an_outage_is_refused_before_anything_changes(tiny, monkeypatch):
    around = {"gpus": ["one"], "free_memory": 1 << 40}
    old = launch(group(tiny, "decode", device="cuda"), **around)
    new = launch(group(tiny, "decode", device="cuda", kv_blocks=9), **around)
    (part,), rollout, stages = parts_of(old), Rollout(old), []
    state = controller.State(True, None, {part.name: controller.Replicas(1, 1, 1)}, False)
    monkeypatch.setattr(controller, "state", lambda: state)
    rollout._counts, rollout._reach = {part: 1}, lambda _, counts, *rest: stages.append(counts)
    with pytest.raises(SetupError, match=r"no spare GPU.*tiny.*--allow-downtime"):
        rollout.roll(new, print, allows_downtime=False)
    assert stages == []
    rollout.roll(new, print, allows_downtime=True)
    assert [sum(counts.values()) for counts in stages[:3]] == [1, 0, 1]
