import json
import shutil
from pathlib import Path

import pytest

from baton.errors import SetupError
from cluster.config import Model, load_config, parse_config, parse_size
from cluster.models import resolve_model
from cluster.sizing import plan_groups

GIB = 1 << 30
ONE = "models: [{source: a}]\n"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("models: [{source: a, groups: [{role: decode, replica: 2}]}]",
         r"`models\[0\].groups\[0\].replica`. Did you mean `replicas`"),
        ("models: [{source: a, defaults: {temprature: 1}}]", "Did you mean `temperature`"),
        ("listen: {port: 99999}\nmodels: [{source: a}]", "listen.port"),
        ("models: [{source: a}]\nmodels: [{source: b}]", "given again on line 2"),
        ("models: [{source: a}, {source: b, aliases: [a]}]", "'a' is used twice"),
        ("models: [{source: a, groups: [{role: prefill}]}]", "at least one decode"),
        ("models: [{source: a, groups: [{role: decode, kv_memory: lots}]}]", "kv_memory"),
        ("models: [{source: a, kv_dtype: int8}]", "kv_dtype"),
        ("models:\n\t- source: a", "not valid YAML.*line 2"),
        ("", "models"),
        ("models: [{source: a, price: {input: 1, output: 2, cached: 1}}]", "mean `cached_input`"),
        ("models: [{source: a, price: {input: 1, output: -2}}]", r"from 0 to.*models\[0\].price"),
        ("models: [{source: a, groups: [{role: decode, accounts: [a/b]}]}]", "accounts"),
        (ONE + "accounts: {acme: {token_per_minute: 1}}", "accounts.acme.token_per_minute"),
        (ONE + "database: mysql://db/baton", "postgresql:// URL"),
        (ONE + "database: host=db user=baton", "postgresql:// URL"),
        (ONE + "database: ${DATABASE_URL}", "postgresql:// URL"),
        (ONE + "database: localhost:5432/baton", "postgresql:// URL"),
        (ONE + "accounts: {007: {}}", "as 7. Put it in quotes"),
        (ONE + "queue: {max_batch_size: 1GiB}", "max_batch_size.*128MiB"),
        (ONE + "webhooks: [{url: hooks.test/a, secret: s}]", r"webhooks\[0\].url"),
        (ONE + "webhooks: [{url: 'http://hooks.test'}]", "secret"),
    ],
)  # fmt: skip
def test_a_mistake_is_named(tmp_path, text, complaint):
    (tmp_path / "cluster.yaml").write_text(text)
    with pytest.raises(SetupError, match=complaint):
        load_config(tmp_path / "cluster.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_write_it_is_read(tmp_path, encoding):
    (tmp_path / "weights").mkdir()
    text = 'listen:\r\n  port: "8001"\r\nrouters:\r\nmodels:\r\n  - source: weights # ours\r\n'
    (tmp_path / "cluster.yaml").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "cluster.yaml")
    assert (config.listen.port, config.routers) == (8001, 1)
    assert (config.models[0].name, config.models[0].source) == (
        "weights",
        str(tmp_path / "weights"),
    )


def test_the_example_files_are_valid():
    examples = list(Path(__file__).parents[2].glob("deploy/*.yaml"))
    assert examples
    assert all(load_config(path).models for path in examples)


def test_sizes():
    sizes = ["2GiB", "2 g", "2GB", "1.5Mi", "100", 100]
    assert list(map(parse_size, sizes)) == [2 * GIB, 2 * GIB, 2 * 10**9, 3 << 19, 100, 100]


def test_defaults_come_from_the_cluster_file_then_the_generation_config(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    generation = {"temperature": 0.6, "top_k": 20, "eos_token_id": [5, 6]}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    config = parse_config({"models": [{"source": str(tmp_path), "defaults": {"temperature": 0}}]})
    spec = resolve_model(config.models[0])
    assert (spec.defaults.given(), spec.stop_tokens) == (
        {"temperature": 0, "top_k": 20},
        [5, 6, 257],
    )


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type 'longrope'"),
        ({"hidden_size": None}, "hidden_size"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
    ],
)
def test_a_model_that_cannot_run_is_refused(tiny_folder, tmp_path, change, complaint):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SetupError, match=complaint):
        resolve_model(Model(source=str(tmp_path)))


def plan(smol, free, kv_memory=None, **model):
    groups = [{"role": role, "kv_memory": kv_memory} for role in ("prefill", "decode")]
    config = parse_config({"models": [{"source": "any", "groups": groups, **model}]})
    return plan_groups(config, [smol], free, cores=2)


def test_default_pools_follow_free_memory(smol):
    small, large = (plan(smol, free * GIB)[0].kv_blocks * smol.kv.block_bytes for free in (4, 16))
    assert 0 < small < GIB / 2 < 2 * GIB < large < 4 * GIB


def test_the_context_shrinks_to_the_pool_unless_it_was_asked_for(smol):
    assert plan(smol, 8 * GIB, "36MiB")[0].model.max_context == 102 * 16
    with pytest.raises(SetupError, match="holds 1632 tokens"):
        plan(smol, 8 * GIB, "36MiB", max_context=4096)


@pytest.mark.parametrize(("free", "kv_memory"), [(1, None), (8, "1TiB"), (8, "1KiB")])
def test_too_little_memory_is_refused(smol, free, kv_memory):
    with pytest.raises(SetupError, match="Too little memory"):
        plan(smol, free * GIB, kv_memory)


@pytest.mark.parametrize("source", ["~nobody-at-all/model", "x" * 300])
def test_an_impossible_path_is_a_missing_model(tmp_path, source):
    (tmp_path / "cluster.yaml").write_text(f"models: [{{source: {source}}}]")
    with pytest.raises(SetupError, match="neither a folder nor a hub id"):
        resolve_model(load_config(tmp_path / "cluster.yaml").models[0])
