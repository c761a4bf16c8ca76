"""A model's `draft`, from the cluster file to its spec, its download and its memory."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest
import yaml
from safetensors.torch import load_file

from baton.errors import SetupError
from baton.hub.model_dir import WEIGHT_INDEX
from cluster.config import Draft, Model, load_config, parse_config
from cluster.config.flags import Flags
from cluster.planning.models import resolve_model
from cluster.planning.sizing import plan_groups
from tests.support.drafts import write_mla_eagle, write_speculators_eagle
from tests.support.hub import Hub
from tests.support.models import DEEPSEEK, write_tokenizer

EAGLE = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "num_hidden_layers": 1,
    "draft_vocab_size": 100,
    "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
}
SMALLER = {"intermediate_size": 50}
THREE_HEADS = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 3}
WITH_MTP = DEEPSEEK | {"model_type": "deepseek_v3", "num_nextn_predict_layers": 1}


@pytest.fixture
def write(tiny_folder, tmp_path):
    """Writes a variant of the tiny model. Nothing here reads its weights."""

    def write(name, changes, *, tokenizer=True, weights="model.safetensors"):
        (folder := tmp_path / name).mkdir()
        config = json.loads((tiny_folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        if weights:
            (folder / weights).write_bytes(b"weights")
        if tokenizer:
            write_tokenizer(folder)
        return folder

    return write


def entry(source, draft, **keys):
    model = {"source": str(source), "draft": str(draft) if isinstance(draft, Path) else draft}
    return parse_config({"models": [model | keys]}).models[0]


def on(device, **keys):
    return [{"role": "decode", "device": device} | keys]


@pytest.mark.parametrize("draft", ["eagle", {"source": "./eagle"}])
def test_a_folder_is_relative_to_the_cluster_file(write, tmp_path, draft):
    write("target", {})
    folder = write("eagle", EAGLE, tokenizer=False)
    file = tmp_path / "cluster.yaml"
    file.write_text(yaml.safe_dump({"models": [{"source": "target", "draft": draft}]}))
    spec = resolve_model(load_config(file).models[0])
    assert (spec.draft.folder, spec.draft.architecture.kind) == (str(folder), "eagle3")


@pytest.mark.parametrize(("draft", "kind"), [("mtp", "mtp"), ("MTP", "mtp"), ("./mtp", "eagle3")])
def test_mtp_is_the_models_own_layer_even_beside_such_a_folder(
    write, tmp_path, monkeypatch, draft, kind
):
    write("target", WITH_MTP)
    write("mtp", EAGLE)
    monkeypatch.chdir(tmp_path)
    Path("cluster.yaml").write_text(f"models: [{{source: target, draft: {draft}}}]")
    spec = resolve_model(load_config(Path("cluster.yaml")).models[0])
    assert spec.draft.architecture.kind == kind
    assert (spec.draft.folder == spec.folder) == (kind == "mtp")


@pytest.mark.parametrize(
    ("flag", "expected"),
    [(None, Draft(source="a/b", revision="v1")), ("c/d", Draft(source="c/d")), ("none", None)],
)
def test_the_flag_replaces_the_files_whole_section(flag, expected):
    file = parse_config({"models": [{"source": "a", "draft": {"source": "a/b", "revision": "v1"}}]})
    assert Flags(model={"draft": flag}).apply(file).models[0].draft_settings == expected


@pytest.mark.parametrize(
    ("changes", "quantize", "keys", "int8"),
    [
        (SMALLER, "auto", {"groups": on("cpu")}, True),
        (SMALLER, "auto", {"groups": on("cuda")}, False),
        (SMALLER, "none", {"quantize": "int8"}, False),
        (EAGLE, "auto", {"groups": on("cpu")}, False),
        (EAGLE, "auto", {"quantize": "int8"}, True),
        (EAGLE, "int8", {}, True),
    ],
)
def test_when_a_draft_is_quantized(tiny_folder, write, changes, quantize, keys, int8):
    draft = {"source": str(write("draft", changes)), "quantize": quantize, "fixed_tokens": 3}
    model = entry(tiny_folder, draft, **keys)
    spec = resolve_model(model).draft
    assert (spec.int8, spec.fixed_tokens) == (int8, 3)
    assert model.device == "cpu" or not int8


@pytest.mark.parametrize(
    ("draft", "groups", "complaint"),
    [
        ({"quantize": "int8"}, on("cuda"), r"draft.quantize` is int8, which needs `device` cpu"),
        ({"fixed_tokens": 5}, on("cpu", draft_tokens=4), "is 5, but .* `draft_tokens` 4"),
        ({"fixed_tokens": 17}, on("cpu"), "from 1 to 16"),
        ({"revision": "v1"}, on("cpu"), r"draft.revision` does not apply to `mtp`"),
    ],
)
def test_a_setting_that_cannot_hold_names_its_key(draft, groups, complaint):
    with pytest.raises(SetupError, match=complaint):
        entry("any", {"source": "mtp"} | draft, groups=groups)


@pytest.mark.parametrize(
    ("changes", "files", "complaint"),
    [
        (EAGLE | {"hidden_size": 32}, {}, "cannot use the draft .*draft: hidden_size is 32"),
        (EAGLE, {"weights": "pytorch_model.bin"}, "as safetensors, not as pytorch_model.bin"),
        ({}, {}, "it has 96,000 parameters and the model 96,000"),
        (SMALLER, {"tokenizer": False}, "no tokenizer to compare"),
        ({"num_hidden_layers": 1}, {"tokenizer": False}, "seems to be an EAGLE-1 or EAGLE-2"),
        (SMALLER | {"vocab_size": 257}, {}, "vocab_size is 257, and the model's tokenizer has 258"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(tiny_folder, write, changes, files, complaint):
    with pytest.raises(SetupError, match=complaint):
        resolve_model(entry(tiny_folder, write("draft", changes, **files)))


def test_a_whole_model_needs_the_same_tokens_but_may_be_padded(tiny_folder, write):
    folder = write("draft", SMALLER | {"vocab_size": 320})
    model = entry(tiny_folder, folder)
    assert resolve_model(model).draft.architecture.head_size == 258
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<|end|>", "<|stop|>"))
    with pytest.raises(SetupError, match=r"token 257 is '<\|stop\|>', not '<\|end\|>'"):
        resolve_model(model)
    write_tokenizer(folder, more_control=["<think>"])
    with pytest.raises(SetupError, match="has 259 tokens, and the model's has 258"):
        resolve_model(model)


def test_ep_must_divide_a_drafts_experts(write):
    target = write("target", WITH_MTP)
    draft = write("draft", WITH_MTP | {"n_routed_experts": 8})
    assert resolve_model(entry(target, draft, groups=on("cpu", ep=4))).draft
    with pytest.raises(SetupError, match="ep 3, which does not divide the draft's 8 experts"):
        resolve_model(entry(target, draft, groups=on("cpu", ep=3)))


def test_mtp_is_refused_if_the_checkpoint_has_lost_the_layer(write):
    folder = write("target", WITH_MTP)
    names = {"model.layers.1.mlp.gate.weight": "model.safetensors"}
    (folder / WEIGHT_INDEX).write_text(json.dumps({"weight_map": names}))
    with pytest.raises(SetupError, match=r"no MTP layer .* lists no model\.layers\.2\."):
        resolve_model(entry(folder, "mtp"))
    names["model.layers.2.eh_proj.weight"] = "model.safetensors"
    (folder / WEIGHT_INDEX).write_text(json.dumps({"weight_map": names}))
    assert resolve_model(entry(folder, "mtp")).draft.name == "mtp"


@pytest.mark.parametrize("changes", [EAGLE, SMALLER])
def test_a_random_draft_needs_only_its_config(tiny_folder, write, changes):
    folder = write("draft", changes, tokenizer=False, weights=None)
    assert resolve_model(entry(tiny_folder, folder, random_weights=True)).draft


def test_a_hub_draft_is_pinned_and_fetched_once(tiny_folder, write, tmp_path, monkeypatch):
    with Hub(write("old", EAGLE, tokenizer=False)) as hub:
        hub.use(monkeypatch, tmp_path / "cache")
        commit = hub.push(write("new", EAGLE | {"fc_norm": True}, tokenizer=False), "v2")
        model = entry(tiny_folder, {"source": hub.repo, "revision": "v2"})
        draft = resolve_model(model, with_weights=False).draft
        assert (draft.hub.commit, draft.architecture.fc_norm, hub.sent) == (commit, True, {})
        assert resolve_model(model).draft == draft
        assert Path(draft.folder, "model.safetensors").read_bytes() == b"weights"
        hub.requests.clear()
        assert resolve_model(model).draft == draft
        assert hub.requests == []


@pytest.mark.parametrize(
    ("changes", "weights"), [({"hidden_size": 32}, "model.safetensors"), ({}, "pytorch_model.bin")]
)
def test_a_bad_draft_is_refused_before_the_model_downloads(
    tiny_folder, write, tmp_path, monkeypatch, changes, weights
):
    draft = write("draft", EAGLE | changes, weights=weights)
    with Hub(shutil.copytree(tiny_folder, tmp_path / "origin")) as hub:
        hub.use(monkeypatch, tmp_path / "cache")
        with pytest.raises(SetupError, match=r"hidden_size|\.bin"):
            resolve_model(Model(source=hub.repo, draft=str(draft)))
        assert not hub.sent


def planned(model):
    config = parse_config({"models": [msgspec.to_builtins(model)]})
    (group,) = plan_groups(config, [resolve_model(model)], free=16 << 30, cores=8)
    return group


# A layer of the tiny model has 31,488 parameters: 19,200 in its MLP, 4,096 in each of the query
# and output projections, and as many in those of keys and values together.
@pytest.mark.parametrize(
    ("changes", "tp", "parameters"),
    [
        (EAGLE, 1, 31_488 + 2 * 4096 + 3 * 64 * 64 + (258 + 100) * 64),
        (EAGLE, 2, (31_488 + 2 * 4096 + (258 + 100) * 64) // 2 + 3 * 64 * 64),
        ({"num_hidden_layers": 1, "tie_word_embeddings": True}, 2, (31_488 + 258 * 64) // 2),
        # tp does not divide three heads, so each rank holds all of the attention.
        (THREE_HEADS, 2, 4 * 48 * 64 + (19_200 + 2 * 258 * 64) // 2),
    ],
)
def test_the_plan_counts_a_drafts_weights_and_kv(tiny_folder, write, changes, tp, parameters):
    keys = {"dtype": "bfloat16", "groups": on("cpu", tp=tp, kv_memory="3MiB")}
    draft = {"source": str(write("draft", changes)), "quantize": "none"}
    plain, drafting = (planned(entry(tiny_folder, each, **keys)) for each in (None, draft))
    assert drafting.rank_bytes - plain.rank_bytes == drafting.draft_bytes == 2 * parameters
    assert drafting.kv_blocks <= plain.kv_blocks * 2 // 3


def test_mtp_adds_one_layer_and_its_projection(write):
    def weights(draft, layers):
        folder = write(f"{draft}-{layers}", WITH_MTP | {"num_hidden_layers": layers})
        return planned(entry(folder, draft, dtype="bfloat16", groups=on("cpu", tp=2))).rank_bytes

    assert weights("mtp", 2) == weights(None, 3) + 2 * (2 * 64 * 64)


def test_speculation_is_on_by_default_on_gpus(tiny_folder):
    group = planned(entry(tiny_folder, None, groups=on("cuda", accelerator="H200")))
    assert (group.device, group.draft_tokens) == ("cuda", 32)


@pytest.mark.parametrize("writer", [write_speculators_eagle, write_mla_eagle])
def test_the_plan_counts_every_matrix_of_an_eagle_checkpoint(kimi, tmp_path, writer):
    tensors = load_file(writer(tmp_path, kimi.folder) / "model.safetensors")
    stored = sum(tensor.numel() for tensor in tensors.values() if tensor.ndim == 2)
    assert (
        planned(entry(kimi.folder, tmp_path, dtype="bfloat16", groups=on("cpu"))).draft_bytes
        == 2 * stored
    )
