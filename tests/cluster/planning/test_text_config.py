"""The dtype and the stop tokens of a model that has a `text_config`."""

import json

import pytest

from cluster.config import Model
from cluster.planning.models import resolve_model
from tests.support import kimi
from tests.support.qwen3_5 import write_qwen3_5

LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 288,
    "max_position_embeddings": 64,
}


def resolved(folder, config, **text):
    path = folder / "alone/config.json"
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(config | {"text_config": config["text_config"] | text}))
    spec = resolve_model(Model(source=str(path), name="m"), with_weights=False)
    return spec.dtype, spec.stop_tokens


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_a_whole_qwen_has_them_in_its_text_config(tmp_path, key):
    config = json.loads((write_qwen3_5(tmp_path, whole=True) / "config.json").read_text())
    del config["dtype"]
    text = {key: "float16", "eos_token_id": 7}
    assert resolved(tmp_path, config, **text) == ("float16", [7])
    config |= {"dtype": "float32", "eos_token_id": [5]}
    assert resolved(tmp_path, config, **text) == ("float32", [5, 7])


def test_kimi_and_smolvlm_take_neither_from_there(tmp_path):
    vision = {f"vt_{key}": value for key, value in kimi.VISION.items()}
    for config in (
        {"model_type": "idefics3", "text_config": LLAMA, "vision_config": {"patch_size": 16}},
        {"model_type": "kimi_k25", "text_config": kimi.TEXT, "vision_config": vision},
    ):
        assert resolved(tmp_path, config, dtype="float16", eos_token_id=7) == ("bfloat16", [])
