"""What cannot be served is refused before any weights download, and the rest gets its files."""

import json
import shutil
from pathlib import Path

import pytest

from baton.errors import SetupError
from baton.hub.model_dir import DEEPSEEK_ENCODING, WEIGHT_INDEX
from cluster.commands import fetch as fetch_command
from cluster.config import Model, parse_config
from cluster.planning.models import read_model, resolve_model
from cluster.planning.planner import plan_cluster
from tests.support.dsa_configs import DEEPSEEK_V32
from tests.support.hub import Hub
from tests.support.qwen3_5 import write_qwen3_5

GROUP = {"role": "decode", "device": "cpu", "kv_memory": "16MiB"}


@pytest.fixture
def origin(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "origin")


@pytest.fixture
def hub(origin, tmp_path, monkeypatch):
    with Hub(origin) as hub:
        hub.use(monkeypatch, tmp_path / "cache")
        yield hub


def change(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def serve(*models):
    config = parse_config({"models": [{"groups": [GROUP]} | model for model in models]})
    return plan_cluster(config, [False] * len(models), serving=True)


@pytest.mark.parametrize(
    ("changes", "keys", "complaint"),
    [
        ({"model_type": "gpt2"}, {}, "model_type 'gpt2' is not supported; Baton runs llama"),
        ({"model_type": "deepseek_v41"}, {}, "lacks compressed sparse attention"),
        ({"model_type": "gemma4_text"}, {}, "lacks heads whose width differs"),
        ({"quantization_config": {"quant_method": "gptq"}}, {}, "quantization_config.* not supp"),
        ({"rope_parameters": {"rope_type": "longrope"}}, {}, "longrope"),
        ({"vocab_size": 100}, {}, "tokenizer .* has 258 tokens"),
        ({}, {"chat_template": "{% if messages %}{{ messages }}"}, "template"),
        ({}, {"groups": [GROUP | {"tp": 3}]}, "tp is 3"),
        ({}, {"groups": [GROUP | {"kv_memory": "1KiB"}]}, "Too little memory"),
    ],
)
def test_nothing_is_downloaded_for_a_file_with_a_model_that_cannot_run(
    hub, origin, tmp_path, changes, keys, complaint
):
    change(other := shutil.copytree(origin, tmp_path / "other"), **changes)
    hub.push(other, "other")
    with pytest.raises(SetupError, match=complaint):
        serve({"source": hub.repo}, {"source": hub.repo, "name": "b", "revision": "other"} | keys)
    assert not hub.sent
    serve({"source": hub.repo})
    assert hub.sent


def test_fetch_downloads_nothing_for_a_broken_chat_template(hub, origin, tmp_path, monkeypatch):
    (origin / "chat_template.jinja").write_text("{% if messages %}")
    hub.push(origin)
    (file := tmp_path / "cluster.yaml").write_text(json.dumps({"models": [{"source": hub.repo}]}))
    monkeypatch.setattr(fetch_command, "running_address", lambda: None)
    with pytest.raises(SetupError, match="template"):
        fetch_command.fetch(file)
    assert not hub.sent


def test_a_download_has_the_indexed_shards_and_no_other_copy_of_the_weights(hub, origin):
    before = {path.name for path in origin.iterdir()}
    index = {"weight_map": {"lm_head.weight": "model.safetensors", "mtp.fc": "mtp.safetensors"}}
    wanted = {"mtp.safetensors": "x", "hf_quant_config.json": "{}", "chat_template.jinja": "x"}
    wanted[WEIGHT_INDEX] = json.dumps(index)
    copies = ["original/model.safetensors", "original/config.json", "metal/model.bin"]
    for name, text in (wanted | dict.fromkeys(copies, "{}")).items():
        (origin / name).parent.mkdir(exist_ok=True)
        (origin / name).write_text(text)
    hub.push(origin)
    folder = Path(resolve_model(Model(source=hub.repo)).folder)
    assert {path.name for path in folder.iterdir()} == before | wanted.keys()


def test_a_cache_without_deepseeks_chat_format_is_completed(hub, origin):
    (origin / "config.json").write_text(json.dumps(DEEPSEEK_V32))
    (origin / DEEPSEEK_ENCODING).parent.mkdir()
    (origin / DEEPSEEK_ENCODING).write_text("")
    hub.push(origin)
    for _ in range(2):
        spec = read_model(Model(source=hub.repo), with_weights=False)
        Path(spec.folder, DEEPSEEK_ENCODING).unlink()  # fails unless it was fetched


def test_mtp_is_looked_for_under_the_familys_own_name(tmp_path):
    model = Model(source=str(write_qwen3_5(tmp_path)), draft="mtp")

    def read(name):
        (tmp_path / WEIGHT_INDEX).write_text(json.dumps({"weight_map": {name: "a.safetensors"}}))
        return read_model(model, with_weights=False)

    assert read("mtp.layers.0.mlp.up_proj.weight").draft
    with pytest.raises(SetupError, match=r"lists no mtp\.layers\.0\.\*"):
        read("model.language_model.layers.3.mlp.up_proj.weight")


@pytest.mark.parametrize(
    ("draft", "complaint"),
    [
        ({"source": "small"}, "it has recurrent layers"),
        ({"source": "mtp", "fixed_tokens": 8}, "fixed_tokens is 8, but .* at most 7"),
    ],
)
def test_a_draft_may_have_no_state_nor_outrun_its_targets(tmp_path, monkeypatch, draft, complaint):
    monkeypatch.chdir(tmp_path)
    write_qwen3_5(tmp_path / "target")
    write_qwen3_5(tmp_path / "small", intermediate_size=128)
    with pytest.raises(SetupError, match=complaint):
        serve({"source": "target", "draft": draft})
