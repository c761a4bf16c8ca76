from dataclasses import replace

import msgspec

from baton.messages import GpuUse, Load
from router.status import worker_status
from router.telemetry.metrics import fleet_metrics
from tests.support.views import view

RELEASED_KEYS = """
    id state node role model group pid shard_pids kernels blocks_total block_bytes running waiting
    queued_prompts queued_tokens queued_pairs streams context_tokens blocks_in_use blocks_cached
    leases kv_bytes_received kv_read_seconds failed_transfers preemptions images_encoded
    grammars_compiled blocks_loaded failed_copies prompt_steps rates gpu background drafted_tokens
    accepted_drafts tiers busy
"""


def shown(worker):
    return msgspec.to_builtins(worker_status(worker))


def test_a_worker_has_the_keys_that_released_clients_read():
    entry = shown(view("d", tiers={"host": [b"a"]}))
    assert entry.keys() >= set(RELEASED_KEYS.split())
    assert " ".join(entry["rates"]) == "step stream context token pair trip link host disk"
    assert entry["background"] == {"running": 0, "waiting": 0, "blocks_in_use": 0}
    assert entry["tiers"] == {"host": {"blocks_cached": 1, "blocks_total": 10_000}}


def test_slots_are_shown_and_counted_for_a_model_with_a_state():
    plain, hybrid = view("d"), replace(view("h"), load=Load(states_in_use=3, states_cached=2))
    hybrid.info = msgspec.structs.replace(hybrid.info, states_total=9, state_bytes=100)
    assert shown(plain)["slots"] is None
    assert shown(hybrid)["slots"] == {"in_use": 3, "cached": 2, "total": 9, "slot_bytes": 100}
    (metric,) = (m for m in fleet_metrics([hybrid], [], [], 1) if "slots" in m.name)
    counts = [(labels["worker"], labels["state"], count) for labels, count in metric.points]
    assert counts == [("h", "in_use", 3), ("h", "cached", 2), ("h", "free", 4)]


def test_gpu_use_is_an_object_in_the_status_though_an_array_on_the_link():
    assert shown(view("d"))["gpu"] is None
    busy = replace(view("d"), load=Load(gpu=GpuUse(0.5, 1, 2)))
    assert shown(busy)["gpu"] == {"utilization": 0.5, "memory_used": 1, "memory_total": 2}
