"""What `quantization_config` says of each module, and which configs are refused."""

import msgspec
import pytest

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.families import parse_architecture
from baton.models.families.quantization import with_modelopt
from baton.models.layout import Layout
from baton.models.quantization import Scheme

LLAMA = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
INT4 = {"type": "int", "num_bits": 4, "group_size": 128}
FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
NVFP4 = Scheme("nvfp4", (1, 16))


def read(config):
    return parse_architecture(LLAMA | {"quantization_config": config})


def compressed(weights, packing="pack-quantized", **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups} | more


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method 'gptq' is not supported"),
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        (["fp8"], "no mapping"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "expert_dtype"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "awq", "version": "GEMV"}, "version gemv"),
        ({"quant_method": "awq", "bits": 8}, "bits 8"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "quant_algo W4A16_AWQ"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size is 32"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        (compressed(INT4 | {"actorder": "group"}), "weight_g_idx"),
        (compressed(INT4 | {"num_bits": 8}), "int8 weights"),
        (compressed({"strategy": "channel"}, "int-quantized"), "int8 weights, int-quantized"),
        (compressed(INT4, "marlin-24"), "marlin-24"),
        (compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(INT4, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed(INT4, ignore=["re:("]), "no regular expression"),
    ],
)
def test_an_unsupported_format_is_refused_by_name(config, complaint):
    with pytest.raises(SetupError, match=f"quantization_config: .*{complaint}"):
        read(config)


def test_named_targets_come_before_all_linear_layers_and_after_ignored_ones():
    config = compressed(INT4, "mixed-precision", ignore=["lm_head", r"re:.*\.0\.self_attn"])
    config["config_groups"]["group_0"]["format"] = "pack-quantized"
    attention = {"targets": ["re:.*self_attn"], "weights": FP8, "format": "float-quantized"}
    config["config_groups"]["group_1"] = attention
    scheme_of = read(config).quantization.scheme_of
    assert scheme_of("language_model.lm_head") is None
    assert scheme_of("model.layers.0.self_attn.q_proj") is None
    assert scheme_of("model.layers.1.self_attn.q_proj") == Scheme("fp8", (1, 0))
    assert scheme_of("model.layers.1.mlp.up_proj") == Scheme("int4", (1, 128))


def test_a_listed_name_covers_whole_parts_of_a_modules_name():
    ignored = ["mlp.gate", "model.layers.1", "model.layers.*.self_attn"]
    scheme_of = read({"quant_algo": "NVFP4", "ignore": ignored}).quantization.scheme_of
    modules = ["2.mlp.gate", "2.mlp.gate_proj", "1.mlp.up_proj", "10.mlp.up_proj", "2.self_attn.k"]
    found = [scheme_of(f"model.layers.{module}") for module in modules]
    assert found == [None, NVFP4, None, NVFP4, None]


def test_awq_lists_substrings_with_or_without_the_language_models_prefix():
    ignored = ["shared_expert", "mlp.gate", "model.layers.1."]
    scheme_of = read(
        {"quant_method": "awq", "modules_to_not_convert": ignored}
    ).quantization.scheme_of
    modules = ["2.mlp.shared_experts.up_proj", "2.mlp.gate", "1.mlp.up_proj", "10.mlp.gate_proj"]
    for prefix in ("model", "model.language_model"):
        found = [bool(scheme_of(f"{prefix}.layers.{module}")) for module in modules]
        assert found == [False, False, False, True]


def test_a_table_of_every_expert_stays_small_enough_to_send():
    layers = {
        f"model.layers.1.mlp.experts.{n}.up_proj": {"quant_algo": "NVFP4"} for n in range(999)
    }
    arch = read({"quant_algo": "MIXED_PRECISION", "quantized_layers": layers})
    message = msgspec.msgpack.encode(arch)
    assert len(message) < 2000
    assert msgspec.msgpack.decode(message, type=Architecture) == arch
    assert arch.quantization.scheme_of("model.layers.1.mlp.experts.0.down_proj") == NVFP4
    assert arch.quantization.scheme_of("model.layers.0.mlp.up_proj") is None


@pytest.mark.parametrize(
    ("own", "label"),
    [(None, "NVFP4"), ({"quant_method": "modelopt"}, "NVFP4"), ({"quant_algo": "FP8"}, "FP8")],
)
def test_modelopts_own_file_counts_unless_the_config_states_a_format(own, label):
    beside = {"producer": {}, "quantization": {"quant_algo": "NVFP4"}}
    config = with_modelopt(LLAMA | {"quantization_config": own}, beside)
    assert parse_architecture(config).quantization.label == label


def test_modelopt_without_a_format_is_refused_unless_it_only_calibrated_the_cache():
    assert read({"quant_algo": None, "kv_cache_quant_algo": "FP8"}).quantization is None
    with pytest.raises(SetupError, match=r"hf_quant_config\.json"):
        read({"quant_method": "modelopt"})


@pytest.mark.parametrize("size", [40, 96, 100, 144, 1408])
def test_quantized_shards_cover_every_column(size):
    layout = Layout(tp=4)
    for cut in (layout.mlp_columns, layout.expert_columns):
        shards = [cut(rank, size, quantized=True) for rank in range(4)]
        assert [column for shard in shards for column in shard] == list(range(size))
    assert all(layout.mlp_columns(rank, size, quantized=True) for rank in range(4))
