import json
import shutil

import pytest

from baton.errors import SetupError
from cluster.config import Model, load_config, parse_config
from cluster.config.flags import Flags
from cluster.config.sizes import parse_size
from cluster.planning.models import resolve_model
from cluster.planning.sizing import plan_groups

GIB = 1 << 30
ONE = "models: [{source: a}]\n"
GROUP = "models:\n  - source: a\n    groups:\n      - role: decode\n        "  # then line 5
MODEL = "models:\n  - source: a\n    "  # then line 3


@pytest.mark.parametrize(
    ("text", "line", "complaint"),
    [
        (GROUP + "replica: 2", 5, r"`models\[0\].groups\[0\].replica`. Did you mean `replicas`"),
        (GROUP + "KV-Memory: 2", 5, "Did you mean `kv_memory`"),
        (MODEL + "defaults: {temprature: 1}", 3, "Did you mean `temperature`"),
        (MODEL + "price: {input: 1, output: 2, cached: 1}", 3, "mean `cached_input`"),
        (MODEL + "tp: 2", 3, r"unknown key `models\[0\].tp`"),
        (ONE + "listen: {port:80}", 2, "unknown key `listen.port:80`. Did you mean `port`"),
        (ONE + "listen: {zzz: 1}", 2, "Known keys: host, port"),
        (ONE + "accounts:\n  acme:\n    token_per_minute: 1", 4, "accounts.acme.token_per_minute"),
        ("x-a: &a\n  tpp: 2\n" + GROUP + "<<: *a", 2, r"groups\[0\].tpp`. Did you mean `tp`"),
        ("x-a: &a {tp: 2}\n" + GROUP + "tp: 0\n        <<: *a", 6, "tp` should be a whole number"),
        ("", 1, "mapping with the key `models`"),
        ("routers: 2", 1, "`models` is missing. Give it a list"),
        (MODEL + "groups:\n      - tp: 2", 4, "is missing. Give it `auto`, `decode` or `prefill`"),
        (GROUP + "replicas: {min: 1}", 5, "replicas.max` is missing"),
        (ONE + "listen:\n  port: 99999", 3, "`listen.port` .* from 1 to 65,535.$"),
        (GROUP + "step_timeout: 30s", 5, "step_timeout` should be a number .*, got `str`"),
        (GROUP + "replicas: true", 5, "whole number from 0 to 1,024, or a mapping, got `bool`"),
        (GROUP + "kv_memory: lots", 5, "kv_memory` should be a size such as 512MiB.*bytes.$"),
        (GROUP + "accelerator_memory: 1.5", 5, "should be a size .*got `float`.$"),
        (GROUP + "device: CUDA", 5, "Did you mean `cuda`"),
        (GROUP + "device: gpu", 5, "should be `cpu` or `cuda`.$"),
        (GROUP + "accounts:\n          - a\n          - a/b", 7, r"accounts\[1\]` .* a name"),
        (GROUP + "nodes: my nodes", 5, "nodes` should be a name of up to 63"),
        (MODEL + "quantize: int8\n    groups: [{role: decode, device: cuda}]", 3, "`device` cpu"),
        (MODEL + "kv_dtype: int8", 3, "kv_dtype` should be `auto` or `fp8`"),
        (MODEL + "revision: 1.10", 3, "revision` should be text, got `float`"),
        ("models:\n  source: a", 1, "`models` should be a list .*, got `object`"),
        ("models:\n  - acme/tiny", 2, r"`models\[0\]` should be a mapping, got `str`"),
        (ONE + "accounts:\n  007: {}", 3, "`accounts.7` should be a name .*, got `int`"),
        (ONE + "accounts:\n  a b: {}", 3, "`accounts.a b` should be a name of"),
        (ONE + "accounts:\n  a: {}\n  b: 3", 4, "`accounts.b` should be a mapping"),
        (MODEL + "price:\n      input: 1\n      output: -2", 5, "price.output` .* from 0 to"),
        (MODEL + "price: {input: 1, cached_input: 2, output: 1}", 3, "cached_input` cannot be"),
        (GROUP + "replicas: {min: 3, max: 2}", 5, "replicas.min` cannot be more than `max`"),
        (MODEL + "\n  - source: b\n    aliases: [a]", 5, "'a' is used twice"),
        (GROUP + "\n      - role: decode", 6, r"groups\[1\].name`.*'decode' is used twice"),
        (MODEL + "groups: [{role: prefill}]", 3, "at least one decode"),
        (GROUP + "device: cpu\n        accelerator: H100", 4, "`device` cpu. Remove one"),
        (GROUP + "accelerator_memory: 8g", 5, "needs an `accelerator`"),
        (GROUP + "device: cpu\n      - {role: prefill, device: cuda}", 6, "disagree on KV format"),
        (GROUP + "tp: 4\n    scaling: {accelerators: 2}", 6, "is 2, and the groups need 4"),
        (ONE + "database: mysql://db/baton", 2, "postgresql:// URL"),
        (ONE + "database: host=db user=baton", 2, "postgresql:// URL"),
        (ONE + "database: ${DATABASE_URL}", 2, "postgresql:// URL"),
        (ONE + "database: localhost:5432/baton", 2, "postgresql:// URL"),
        (ONE + "queue: {max_batch_size: 1GiB}", 2, "max_batch_size.*128MiB"),
        (ONE + "webhooks: [{url: hooks.test/a, secret: s}]", 2, r"webhooks\[0\].url"),
        (ONE + "webhooks: [{url: 'http://hooks.test'}]", 2, "secret"),
        (ONE + "models: [{source: b}]", 2, "`models` was already given on line 1"),
        ("models:\n\t- source: a", 2, r"not valid YAML.*character '\\t'"),
        (MODEL + "name: @cf/a", 3, "character '@' that cannot start any token"),
        (MODEL + 'name: "a\nrouters: 2', 3, "while scanning a quoted scalar"),
        (MODEL + "price: {input: 1\nrouters: 2", 3, "expected ',' or '}'"),
        (MODEL + "name a\nrouters: 2", 3, "could not find expected ':'"),
        (MODEL + "  name: a", 3, "mapping values are not allowed here"),
        ("models:\n  - source: a\n   name: a", 3, "expected <block end>"),
        (MODEL + "<<: *common", 3, "undefined alias"),
        (MODEL + "revision: 2026-13-01", 3, "Put it in quotes"),
        (ONE + "---\n" + ONE, 2, "expected a single document"),
        (ONE + "routers:\xc2\xa02", 2, "could not find expected ':'"),
        ("```yaml\n" + ONE + "```", 1, "character '`' that cannot start any token"),
        (ONE + "# caf\xe9 au lait", 2, "UTF-8"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_line(tmp_path, text, line, complaint):
    (tmp_path / "cluster.yaml").write_text(text, "latin-1")
    with pytest.raises(SetupError, match=f"cluster.yaml, line {line}: .*{complaint}"):
        load_config(tmp_path / "cluster.yaml")


@pytest.mark.parametrize(
    "keys",
    [
        {"webhooks": "https://hooks.test/1234"},
        {"webhooks": [{"url": "https://hooks.test", "secret": 1234}]},
        {"database": "mysql://me:1234@db"},
    ],
)
def test_no_message_repeats_a_secret(keys):
    with pytest.raises(SetupError) as caught:
        parse_config({"models": [{"source": "a"}]} | keys)
    assert "1234" not in str(caught.value)


@pytest.mark.parametrize(
    "value", ["*x1234", "!x1234", "!x1234!a", '"1234', "1234: a", "!!int 1234x"]
)
def test_no_syntax_error_repeats_a_secret(tmp_path, value):
    (tmp_path / "cluster.yaml").write_text(f"{ONE}webhooks:\n  - secret: {value}")
    with pytest.raises(SetupError, match="line 3: not valid YAML") as caught:
        load_config(tmp_path / "cluster.yaml")
    assert "1234" not in str(caught.value).removeprefix(str(tmp_path))


def test_a_mistake_in_a_flag_names_the_flag():
    file = {"models": [{"source": "a", "groups": [{"role": "decode"}]}]}
    with pytest.raises(SetupError, match=r"^--kv-memory should be a size"):
        Flags(group={"kv_memory": "lots"}).apply(file)


def test_anchors_merge_keys_and_leading_zeros_are_read(tmp_path):
    shared = "x-pool: &pool {kv_memory: 8 GiB, tp: 2}\n"
    (tmp_path / "cluster.yaml").write_text(shared + GROUP + "tp: 010\n        <<: *pool")
    (group,) = load_config(tmp_path / "cluster.yaml").models[0].groups
    assert (parse_size(group.kv_memory), group.tp) == (8 * GIB, 10)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_crlf_quoted_numbers_and_empty_keys_are_read(tmp_path, encoding):
    (tmp_path / "weights").mkdir()
    text = 'listen:\r\n  port: "8001"\r\nrouters:\r\nmodels:\r\n  - source: weights # ours\r\n'
    (tmp_path / "cluster.yaml").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "cluster.yaml")
    assert (config.listen.port, config.routers) == (8001, 1)
    assert (config.models[0].name, config.models[0].source) == (
        "weights",
        str(tmp_path / "weights"),
    )


def test_sizes_may_be_binary_decimal_or_plain_bytes():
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
