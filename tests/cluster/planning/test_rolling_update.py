from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from ray.serve._private.exceptions import DeploymentIsBeingDeletedError

from baton.errors import SetupError
from baton.protocol import PROTOCOL_VERSION
from baton.specs import Bounds, Price
from cluster.planning.launch import Launch
from cluster.planning.rolling_update import Capacity, GroupVersion, plan_update
from cluster.serve import controller
from cluster.serve.rollout import Rollout, RolloutState
from cluster.serve.versions import group_versions, router_version
from router.settings import Settings
from tests.support.rig import group


def counts_of(model, name, prefill, decode):
    counts = {"prefill": prefill, "decode": decode}
    return {
        GroupVersion(role + name, group(model, role, device="cuda")): n
        for role, n in counts.items()
    }


def roll(old, new, gpus):
    return plan_update(old, [version.spec for version in old], new, Capacity(gpus, 0))


def test_with_room_every_replacement_starts_before_anything_stops(tiny):
    old, new = counts_of(tiny, "a", 1, 2), counts_of(tiny, "b", 1, 2)
    stages = roll(old, new, gpus=6)
    assert (stages[0].counts, stages[-1].counts) == (old | new, new)


sizes = st.tuples(st.integers(0, 3), st.integers(1, 3))


@given(before=sizes, after=sizes, spare=st.integers(0, 3), is_incompatible=st.booleans())
def test_an_update_fits_its_gpus_and_keeps_a_usable_decode_worker_unless_it_says_so(
    tiny, before, after, spare, is_incompatible
):
    other = replace(tiny, max_context=99) if is_incompatible else tiny
    old, new = counts_of(tiny, "a", *before), counts_of(other, "b", *after)
    stages = roll(old, new, gpus := max(sum(before), sum(after)) + spare)
    assert (stages[-1].counts, stages[-1].has_new_routers) == (new, True)
    assert all(sum(stage.counts.values()) <= gpus for stage in stages)
    assert any(stage.outage for stage in stages) == (gpus == 1)
    for stage in stages if gpus > 1 else ():
        compatibility_hash = (other if stage.has_new_routers else tiny).compatibility_hash
        usable = (
            version for version, n in stage.counts.items() if n and version.spec.role == "decode"
        )
        assert compatibility_hash in {version.spec.model.compatibility_hash for version in usable}


@pytest.mark.parametrize("to_auto", [True, False])
@pytest.mark.parametrize("gpus", [2, 3, 4])
def test_a_change_between_fixed_and_auto_roles_always_leaves_a_decoder(tiny, to_auto, gpus):
    fixed = counts_of(tiny, "a", 1, 1)
    auto = {GroupVersion("auto", group(tiny, "auto", device="cuda")): 2}
    old, new = (fixed, auto) if to_auto else (auto, fixed)
    stages = roll(old, new, gpus)
    assert (stages[-1].counts, stages[-1].has_new_routers) == (new, True)
    for counts, has_new_routers, outage in stages:
        known = new if has_new_routers else old
        assert any(counts.get(version) for version in known if version.spec.role != "prefill")
        assert sum(counts.values()) <= gpus and not outage


@pytest.mark.parametrize("awake", [0, 1])
def test_requests_that_must_wait_for_incompatible_workers_do_so_at_the_new_routers(tiny, awake):
    old, new = counts_of(tiny, "a", 0, awake), counts_of(replace(tiny, max_context=99), "b", 0, 1)
    first, *_ = roll(old, new, gpus=1)
    assert first == (old, True, ["tiny"] * awake)


def launch(spec, **rest):
    fixed = {"host": "", "port": 0, "grpc_port": 0, "routers": 1, "log": "", "scratch": ""}
    return Launch(groups=[spec], settings=Settings(database=""), **fixed | {"gpus": []} | rest)


def test_a_change_replaces_only_the_processes_that_it_concerns(tiny):
    def replaced(spec, **rest):
        old, new = launch(group(tiny, "decode", bounds=Bounds(max=2))), launch(spec, **rest)
        return group_versions(old) != group_versions(new), router_version(old) != router_version(
            new
        )

    same = group(tiny, "decode", bounds=Bounds(max=2))
    assert replaced(replace(same, bounds=Bounds(max=5), replicas=3)) == (False, False)
    priced = replace(tiny, price=Price(input=Decimal(1), output=Decimal(2)))
    assert replaced(replace(same, model=priced)) == (False, True)
    assert replaced(replace(same, kv_blocks=9))[0]
    assert replaced(same, epoch=1) == (True, True)


class FakeRollout(Rollout):
    """A rollout without Ray. It logs each stage's size, and cannot grow while `is_broken`."""

    def __init__(self, monkeypatch, spec, replicas, gpus):
        self.machine = {"gpus": ["one"] * gpus, "free_memory": 1 << 40}
        super().__init__(RolloutState(launch(spec, **self.machine)))
        self._counts, self.sizes = dict.fromkeys(group_versions(self.launch), replicas), []
        self.is_broken, self.failing_stage = False, None
        monkeypatch.setattr(controller, "state", self.state)

    def state(self):
        counts = {version.name: controller.Replicas(n, n, n) for version, n in self._counts.items()}
        return controller.State(True, None, counts, False, [])

    def deploy(self, spec, allows_downtime=False):
        self.sizes = []
        self.roll(launch(spec, **self.machine), print, allows_downtime=allows_downtime)
        return self.sizes

    def _apply_stage(self, launch, counts, *_):
        if self.is_broken and sum(counts.values()) > sum(self._counts.values()):
            raise SetupError("Bad weights.")
        if len(self.sizes) == self.failing_stage:
            self.failing_stage = None
            raise SetupError("Interrupted.")
        self.launch, self._counts = launch, counts
        self.sizes.append(sum(counts.values()))


def test_an_update_that_needs_an_outage_is_refused_before_anything_changes(tiny, monkeypatch):
    rollout = FakeRollout(monkeypatch, old := group(tiny, "decode", device="cuda"), 1, gpus=1)
    with pytest.raises(SetupError, match=r"no spare GPU.*tiny.*--allow-downtime"):
        rollout.deploy(replace(old, kv_blocks=9))
    assert rollout.sizes == []
    assert rollout.deploy(replace(old, kv_blocks=9), allows_downtime=True)[:3] == [1, 0, 1]


def test_after_a_failed_rollback_the_same_file_is_deployed_again(tiny, monkeypatch):
    rollout = FakeRollout(monkeypatch, old := group(tiny, "decode", device="cuda"), 1, gpus=1)
    assert rollout.deploy(old) == []
    rollout.is_broken = True
    with pytest.raises(SetupError, match="Rolling back failed too"):
        rollout.deploy(replace(old, kv_blocks=9), allows_downtime=True)
    rollout.is_broken = False
    assert rollout.deploy(old)[-1] == 1
    assert rollout.deploy(old) == []


def test_a_model_at_zero_gets_a_worker_for_its_old_routers_in_an_incompatible_update(
    tiny, monkeypatch
):
    rollout = FakeRollout(monkeypatch, old := group(tiny, "decode", device="cuda"), 0, gpus=2)
    assert rollout.deploy(replace(old, model=replace(tiny, max_context=99))) == [2, 2, 1]


def released(model):
    return group(replace(model, protocol=PROTOCOL_VERSION - 1), "decode", device="cuda", replicas=2)


@pytest.mark.parametrize("gpus", [2, 3, 4])
def test_an_upgrade_that_fails_at_any_stage_leaves_routers_that_can_use_every_worker(
    tiny, monkeypatch, gpus
):
    new = group(replace(tiny, max_context=99), "decode", device="cuda", replicas=2)
    stages = len(FakeRollout(monkeypatch, released(tiny), 2, gpus).deploy(new))
    protocols = []
    for stage in range(stages):
        rollout = FakeRollout(monkeypatch, released(tiny), 2, gpus)
        rollout.failing_stage = stage
        with pytest.raises(SetupError, match="was rolled back"):
            rollout.deploy(new)
        (routed,), ((version, count),) = rollout.launch.groups, rollout._counts.items()
        assert (version.spec, count, routed.model.max_context) == (routed, 2, tiny.max_context)
        protocols.append(rollout.launch.protocol)
    # The release's processes stay only if none was stopped, which takes a spare GPU.
    assert protocols == [PROTOCOL_VERSION - (gpus > 2)] + [PROTOCOL_VERSION] * (stages - 1)


def test_an_upgrade_that_fails_at_once_keeps_the_workers_that_the_release_named(tiny, monkeypatch):
    rollout = FakeRollout(monkeypatch, old := released(tiny), 2, gpus=4)
    rollout._counts, rollout.failing_stage = {GroupVersion("decode-old", old): 2}, 0
    with pytest.raises(SetupError, match="was rolled back"):
        rollout.deploy(group(tiny, "decode", device="cuda", replicas=2))
    assert (rollout._counts, rollout.sizes) == ({GroupVersion("decode-old", old): 2}, [2])


def test_a_rollback_waits_for_a_deployment_that_is_being_deleted(tiny, monkeypatch):
    def resize(name, count):
        raise DeploymentIsBeingDeletedError(name)

    monkeypatch.setattr(controller, "resize", resize)
    deleting = controller.State(True, None, {"decode": controller.Replicas(0, 0, 1)}, False, [])
    rollout = Rollout(RolloutState(launch(group(tiny, "decode"))))
    assert not rollout._is_reached(deleting, {"decode": 1})


def test_an_upgrade_wakes_no_worker_for_routers_that_could_not_use_it(tiny, monkeypatch):
    rollout = FakeRollout(monkeypatch, released(tiny), 0, gpus=2)
    assert rollout.deploy(group(tiny, "decode", device="cuda"))[:2] == [0, 1]
