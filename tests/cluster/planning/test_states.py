"""How memory is divided between blocks and states, and what a state rules out."""

from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import WindowConfig
from baton.models.delta import DeltaConfig
from baton.models.layout import Layout
from baton.pools import PoolSizes
from cluster.config import parse_config
from cluster.output.display import show_plan
from cluster.planning.sizing import plan_groups
from cluster.planning.windows import without_idle_window
from engine.runner import gpu
from tests.support.kv_parts import drafted, gqa

GIB = 1 << 30
# The caches of Qwen3.5-27B: 64 KiB of KV a token, and a state of over 144 MiB.
DELTA = DeltaConfig(
    layers=tuple(index for index in range(64) if index % 4 < 3),
    key_heads=16,
    value_heads=48,
    key_dim=128,
    value_dim=128,
    conv_width=4,
)
HYBRID = replace(
    drafted(replace(gqa(24, 4, layers=64, head_dim=256), delta=DELTA), None), max_context=262_144
)
WINDOWED = replace(gqa(4, 2, layers=2), window=WindowConfig(layers=(0,), tokens=128))


def plan(spec=HYBRID, max_context=None, **keys):
    model = {"source": "any", "max_context": max_context, "groups": [{"role": "decode"} | keys]}
    spec = replace(spec, max_context=max_context or spec.max_context)
    return plan_groups(parse_config({"models": [model]}), [spec], free=1024 * GIB, cores=8)[0]


def share(group):
    return group.state_slots * HYBRID.state.shard(group.layout).block_bytes / (40 * GIB)


@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"tp": 8, "dcp": 2}], ids=str)
def test_both_pools_fill_together_with_typical_sessions_and_use_the_memory(layout):
    group = plan(kv_memory="40GiB", max_running=4, **layout)
    assert group.state_slots / 6 == pytest.approx(group.worker_blocks * 16 / 24_576, rel=0.03)
    used = PoolSizes(group.kv_blocks, group.state_slots + 1).bytes(HYBRID, group.layout)
    assert 0 <= 40 * GIB - used < HYBRID.kv.block_bytes


def test_slots_grow_for_a_batch_of_short_requests_up_to_a_third_of_the_pool():
    cheap = replace(drafted(WINDOWED, None), max_context=100_000)
    assert plan(cheap, kv_memory="16MiB", max_running=64).state_slots == 128
    slots = plan(cheap, kv_memory="16MiB", max_running=256).state_slots
    assert 0.32 < slots * cheap.state.block_bytes / (16 << 20) <= 1 / 3


def test_slots_give_way_only_to_a_context_that_was_asked_for():
    default, asked = (plan(max_context=tokens, kv_memory="18GiB") for tokens in (None, 262_144))
    assert default.model.max_context == default.kv_blocks * 16 < 262_144
    assert asked.kv_blocks * 16 >= 262_144 and 4 < asked.state_slots < default.state_slots / 2
    with pytest.raises(SetupError, match="max_context is 262144, but"):
        plan(max_context=262_144, kv_memory="16.5GiB")


def test_tiers_keep_five_checkpoints_a_session():
    group = plan(kv_memory="4GiB", kv_host_memory="100GiB", kv_disk="1000GiB", tp=2)
    tiers = {
        100: (group.host_blocks, group.host_states),
        1000: (group.disk_blocks, group.disk_states),
    }
    for size, (blocks, states) in tiers.items():
        assert states / 5 == pytest.approx(blocks * 16 / 24_576, rel=0.02)
        assert size - 0.01 < PoolSizes(blocks, states).bytes(HYBRID, Layout()) / GIB <= size
    assert group.host_bytes > 108 * GIB


def test_state_share_divides_the_pool_and_the_tiers():
    group = plan(kv_memory="40GiB", kv_disk="40GiB", state_share=0.75)
    assert share(group) == pytest.approx(0.75, abs=0.01) and group.state_share == 0.75
    assert group.disk_states - group.state_slots in (0, 1)


def test_a_tiny_models_default_pool_has_no_more_slots_than_it_can_use():
    group = plan(drafted(WINDOWED, None))
    assert (group.kv_blocks, group.state_slots) == (65_536, 16_384 + 128)


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"kv_memory": "700MiB"}, r"needs at least \d+.* MiB, as it keeps 4 states"),
        ({"kv_disk": "100MiB"}, "kv_disk below one block and one state"),
        ({"draft_tokens": 8}, "draft_tokens 8, but .* allow at most 7"),
        ({"state_share": 1}, "state_share"),
    ],
)
def test_what_cannot_work_names_its_setting(keys, complaint):
    with pytest.raises(SetupError, match=complaint):
        plan(**keys)


def test_only_a_model_with_a_state_drafts_fewer_tokens_by_default():
    plain = plan(drafted(gqa(4, 2), None), state_share=0.5)
    assert (plain.draft_tokens, plain.state_slots, plain.state_share) == (32, 0, None)
    assert plan().draft_tokens == 7


def test_a_window_that_no_sequence_outgrows_is_full_attention():
    assert without_idle_window(WINDOWED, 129) == WINDOWED
    for context in (100, 128):
        expected = replace(WINDOWED, window=None, max_positions=128)
        assert without_idle_window(WINDOWED, context) == expected


def test_the_plan_shows_the_slots(capsys):
    show_plan([group := plan(kv_memory="40GiB", kv_host_memory="8GiB")])
    expected = (
        f"for the states of its recurrent layers ({group.state_slots} slots a worker); "
        f"{group.host_states} more a worker in host memory; "
    )
    assert expected in capsys.readouterr().out


def test_a_rank_divides_the_gpu_memory_that_it_measures_as_the_plan_did(monkeypatch):
    group, cuda = plan(accelerator="H200", max_context=262_144), Mock()
    cuda.memory_reserved.return_value = cuda.max_memory_reserved.return_value = 0
    monkeypatch.setattr(gpu.torch, "cuda", cuda)

    def measured(size):
        cuda.mem_get_info.return_value = size, 0
        return gpu.gpu_pool_sizes(Mock(), group)

    assert measured(120 * GIB - group.rank_bytes).slots == group.state_slots
    tight = measured(18 * GIB)
    assert tight.blocks * 16 >= 262_144 and 4 < tight.slots < 16
    with pytest.raises(SetupError, match="Too little GPU memory"):
        measured(GIB // 2)
