"""Layouts that cannot work are refused before anything starts, and the others get their plan."""

import json
import re

import msgspec
import pytest
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.layout import Layout
from bench.gpu.shapes import KIMI_LAYERS, LLAMA_8B, spec_of
from cluster.config import Model, parse_config
from cluster.config.flags import Flags
from cluster.planning.models import resolve_model
from cluster.planning.sizing import plan_groups
from tests.support.kimi import FULL_DRAFT
from tests.support.paths import ROOT
from tests.support.rig import group
from tests.support.server import run_baton

GIB = 1 << 30
DEPLOY = ROOT / "deploy"


def plan(spec, *groups):
    roles = ["prefill", "decode"][-len(groups) :]
    entries = [{"role": role} | group for role, group in zip(roles, groups, strict=True)]
    config = parse_config({"models": [{"source": "any", "groups": entries}]})
    return plan_groups(config, [spec], free=16 * GIB, cores=8)


@pytest.mark.parametrize(
    ("model", "group", "complaint"),
    [
        ("kimi", {"tp": 3}, "group decode of kimi .* tp is 3, .* 4 attention heads"),
        ("kimi", {"ep": 3}, "ep is 3, which does not divide the 8 experts"),
        ("kimi", {"dp": 3, "ep": 2}, r"ep is 2, which must divide tp x dp \(3\)"),
        ("kimi", {"tp": 0}, r"groups\[0\].tp"),
        ("kimi", {"tp": 2, "dcp": 4}, r"dcp is 4, which does not divide tp \(2\)"),
        ("kimi", {"tp": 2, "dcp": 2, "kv_disk": "10KiB"}, "below one block for each of 2 shards"),
        ("tiny", {"tp": 2, "dcp": 2}, "dcp is 2, .* With tp 2 and 2 KV heads, that is 1"),
        ("tiny", {"tp": 4, "dcp": 4}, "dcp is 4, .* With tp 4 and 2 KV heads, that is 2"),
        ("tiny", {"ep": 2}, "ep is 2, but the model has no experts"),
        ("tiny", {"dp": 64}, "Too little memory.*dp"),
        ("tiny", {"accelerator": "T4"}, "'T4' needs an accelerator_memory"),
        ("tiny", {"accelerator": "T4", "accelerator_memory": "64KiB"}, "not fit.*Raise tp"),
        ("tiny", {"accelerator": "H200", "kv_memory": "130GiB"}, "120.0 GiB .* for kv_memory"),
        ("tiny", {"accelerator": "H200", "device": "cpu"}, "both an `accelerator` and `device`"),
    ],
)
def test_an_impossible_layout_names_its_setting(request, model, group, complaint):
    with pytest.raises(SetupError, match=complaint):
        plan(request.getfixturevalue(model), group)


def test_tp_must_suit_the_kv_heads_too(tiny):
    shape = msgspec.structs.replace(tiny.architecture, heads=12, kv_heads=4)
    with pytest.raises(SetupError, match="tp is 6, which must divide the 4 KV heads"):
        Layout(tp=6).check(shape)


def test_groups_may_not_disagree_on_kv_format(tiny):
    with pytest.raises(SetupError, match=r"disagree on KV format.*`accelerator`"):
        plan(tiny, {"accelerator": "H200"}, {})


def test_tp_adds_capacity_only_while_there_are_kv_heads_to_divide(tiny, kimi):
    def blocks(spec):
        return [plan(spec, {"tp": tp, "kv_memory": "3MiB"})[0].kv_blocks for tp in (1, 2, 4)]

    assert (blocks(tiny), blocks(kimi)) == ([768, 1536, 1536], [341] * 3)


def test_dcp_multiplies_a_workers_blocks_and_the_context_that_fits(kimi):
    (plain,), (spread,) = (
        plan(kimi, {"tp": 4, "dcp": dcp, "kv_memory": "90KiB", "kv_host_memory": "90KiB"})
        for dcp in (1, 4)
    )
    assert (plain.kv_blocks, plain.worker_blocks, plain.model.max_context) == (10, 10, 160)
    assert (spread.kv_blocks, spread.worker_blocks, spread.model.max_context) == (10, 40, 640)
    assert (plain.host_blocks, spread.host_blocks) == (10, 8)


@pytest.mark.parametrize("value", [None, True, False])
def test_deterministic_reaches_the_models_spec_as_it_was_given(tiny, value):
    raw = {"models": [{"source": tiny.folder, "groups": [{"role": "decode"}]}]}
    (model,) = Flags(model={"deterministic": value}).apply(raw).models
    assert resolve_model(model).deterministic is value


def test_ranks_that_step_together_divide_the_cores(kimi):
    layouts = [{}, {"dp": 2}, {"tp": 2}, {"tp": 2, "dp": 2, "ep": 2}]
    assert [plan(kimi, layout)[0].threads for layout in layouts] == [8, 8, 4, 2]


def check(shared_kimi, tmp_path, name, **changes):
    text = (DEPLOY / name).read_text()
    text = text.replace("source: moonshotai/Kimi-K2.5", f"source: {shared_kimi}/full-config.json")
    (tmp_path / "draft.json").write_text(json.dumps(FULL_DRAFT))
    text = text.replace("lightseekorg/kimi-k2.5-eagle3-mla", "draft.json")
    for old, new in changes.items():
        text = text.replace(old, new)
    (tmp_path / name).write_text(text)
    return run_baton("check", tmp_path / name)


def test_the_plans_for_kimi_on_h200s(shared_kimi, tmp_path):
    pattern = r"H200, each with (\S+) GiB .* and (\S+) GiB of KV \((\S+) tokens"
    names = "kimi-k25-2-nodes.yaml", "kimi-k25-6-nodes.yaml"
    shown = "".join(check(shared_kimi, tmp_path, name).stdout for name in names)
    plans = [
        (float(weights), float(kv), round(int(tokens.replace(",", "")) / 1000))
        for weights, kv, tokens in re.findall(pattern, shown)
    ]
    assert plans == [(72.8, 47.2, 5673), (94.8, 25.2, 379), (72.8, 47.2, 5673), (61.5, 58.5, 879)]
    for size in ("1.0", "5.6"):
        assert f"layers 2, 30, 58) has {size} GiB of bfloat16 weights and 1.6% of the KV" in shown
    assert shown.count("context 262,144") == 4


def test_kimi_does_not_fit_on_eight_h100s(shared_kimi, tmp_path):
    result = check(shared_kimi, tmp_path, "kimi-k25-2-nodes.yaml", H200="H100")
    assert result.returncode == 1
    assert re.search("each H100 would hold 72.8 GiB .* Raise tp or ep", result.stderr)


def test_kimi_samples_as_its_model_card_says_and_stops_at_the_end_of_a_turn(shared_kimi):
    model = Model(source=str(shared_kimi / "tiny"), random_weights=True)
    spec = resolve_model(model)
    assert spec.defaults.given() == {"temperature": 1.0, "top_p": 0.95}
    assert spec.instant_defaults.given() == {"temperature": 0.6, "top_p": 0.95}
    assert spec.stop_tokens == [163585, 163586]


def test_memory_is_planned_for_whichever_role_the_budget_may_go_to(tiny):
    def sizes(budget):
        pools = {"prefill": "6GiB", "decode": "1MiB"}
        groups = [{"role": r, "replicas": {"max": 3}, "kv_memory": s} for r, s in pools.items()]
        model = {"source": "any", "groups": groups, "scaling": {"accelerators": budget}}
        return plan_groups(parse_config({"models": [model]}), [tiny], free=16 * GIB, cores=8)

    assert [group.replicas for group in sizes(3)] == [1, 1]
    with pytest.raises(SetupError, match=r"18\.0 GiB for kv_memory"):
        sizes(4)


@pytest.mark.parametrize(
    ("config", "context", "layout", "given", "expected"),
    [
        (LLAMA_8B, 8192, Layout(), None, True),
        (LLAMA_8B, 8192, Layout(tp=2, dp=4), None, True),
        (LLAMA_8B, 8192, Layout(), False, False),
        (LLAMA_8B, 8192, Layout(tp=4), None, False),
        (LLAMA_8B, 131_072, Layout(), None, False),
        (KIMI_LAYERS, 8192, Layout(), None, False),
        (KIMI_LAYERS, 262_144, Layout(tp=8), True, True),
    ],
)
def test_gpus_are_deterministic_by_default_where_no_faster_path_is_lost(
    config, context, layout, given, expected
):
    model = replace(spec_of(config), max_context=context, deterministic=given)
    assert group(model, "decode", device="cuda", layout=layout).deterministic is expected
    assert group(model, "decode", layout=layout).deterministic
