"""Tiny draft checkpoints in the published formats. `target` is the folder of a tiny model.

Each function returns its folder. Keyword arguments change config.json, and the tensors follow it.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.kimi import TEXT, YARN
from tests.support.models import DEEPSEEK, write_tiny_model

HEAD_SIZE = 200  # the tokens that a draft with `d2t` can guess
_READ_THE_INPUT = ("q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa")


def write_eagle(folder, target, *, prefix="", **changes):
    """As SpecForge writes it: a Llama `midlayer`, `d2t`, and no embedding."""
    layers = _text_config(target)["num_hidden_layers"]
    config = _gqa_layer(target, "llama") | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "draft_vocab_size": HEAD_SIZE,
        # These count outputs, so the last is the target's own.
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, (layers - 1) // 2, layers - 1]},
    }
    config |= changes
    tensors = _eagle_tensors(config, config, target)
    del tensors["embed_tokens.weight"]
    outside = ("lm_head.weight", "d2t", "t2d")
    names = (prefix * (name not in outside) + name for name in tensors)
    names = (name.replace("layers.0.", "midlayer.") for name in names)
    return _save(folder, config, dict(zip(names, tensors.values(), strict=True)))


def write_speculators_eagle(folder, target, *, family="llama", layer=None, **changes):
    """As `speculators` writes it. `layer` changes its `transformer_layer_config`."""
    layers = _text_config(target)["num_hidden_layers"]
    layer = _gqa_layer(target, family) | (layer or {})
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
    config = {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"architectures": [], "name_or_path": None},
        },
        "transformer_layer_config": layer,
        "draft_vocab_size": HEAD_SIZE,
        "norm_before_residual": True,
        "eagle_aux_hidden_state_layer_ids": [0, layers // 2, layers - 1],  # these count inputs
    } | changes
    return _save(folder, config, _eagle_tensors(config, layer, target))


def write_mla_eagle(folder, target, **changes):
    """EAGLE-3.1 for the tiny Kimi, with the whole vocabulary and its own RoPE."""
    text = _text_config(target)
    config = TEXT | {
        "architectures": ["Eagle3DeepseekV2ForCausalLM"],
        "model_type": "kimi_k2",
        "vocab_size": text["vocab_size"],
        "draft_vocab_size": text["vocab_size"],
        "num_hidden_layers": 1,
        "rope_theta": 50_000.0,
        "rope_scaling": YARN | {"type": "yarn", "beta_fast": 1.0},
        "fc_norm": True,
        "norm_output": True,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]},
    }
    config |= changes
    return _save(folder, config, _eagle_tensors(config, dense_mla_layer(config), target))


def write_deepseek_with_mtp(folder, **changes):
    """A target: a tiny DeepSeek-V3 whose checkpoint has an MTP layer after its own two."""
    folder = Path(folder)
    write_tiny_model(folder, "deepseek_v3", **DEEPSEEK | changes)
    config = json.loads((folder / "config.json").read_text()) | {"num_nextn_predict_layers": 1}
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    last = f"model.layers.{layers - 1}."
    shapes = {name.removeprefix(last): t.shape for name, t in tensors.items() if last in name}
    shapes |= {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
    own = _random(shapes | {"eh_proj.weight": (hidden, 2 * hidden)})
    own["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    own["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    tensors |= {f"model.layers.{layers}.{name}": tensor for name, tensor in own.items()}
    return _save(folder, config, tensors)


def write_whole_draft(folder, **changes):
    """A smaller Llama with a padded vocabulary. Two ranks cannot divide its three KV heads."""
    shape = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16}
    return write_tiny_model(Path(folder), seed=1, **shape | {"vocab_size": 264} | changes)


def dense_mla_layer(config):
    """An MLA draft's config, as transformers takes it."""
    return config | {"model_type": "deepseek_v3", "first_k_dense_replace": 99}


def _text_config(target):
    config = json.loads((Path(target) / "config.json").read_text())
    return config.get("text_config", config)


def _gqa_layer(target, family):
    text = _text_config(target)
    return {
        "model_type": family,
        "vocab_size": text["vocab_size"],
        "hidden_size": text["hidden_size"],
        "intermediate_size": 72,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 3000.0,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
    }


def _eagle_tensors(config, layer, target):
    from transformers import AutoConfig, AutoModel

    with torch.device("meta"):
        body = AutoModel.from_config(AutoConfig.for_model(**json.loads(json.dumps(layer))))
    shapes = {name: tuple(tensor.shape) for name, tensor in body.state_dict().items()}
    hidden, text = layer["hidden_size"], _text_config(target)
    for name in (f"layers.0.self_attn.{name}.weight" for name in _READ_THE_INPUT):
        if name in shapes:
            shapes[name] = shapes[name][0], 2 * hidden
    states = len(config.get("eagle_config", config)["eagle_aux_hidden_state_layer_ids"])
    width, vocabulary, head = text["hidden_size"], text["vocab_size"], config["draft_vocab_size"]
    shapes |= {"fc.weight": (hidden, states * width), "lm_head.weight": (head, hidden)}
    shapes["layers.0.hidden_norm.weight"] = (hidden,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{index}.weight": (width,) for index in range(states)}
    if config.get("norm_before_fc"):
        shapes["input_norm.weight"] = (states * width,)
    tensors = _random(shapes)
    if head < vocabulary:
        order = torch.randperm(vocabulary, generator=torch.Generator().manual_seed(0))
        ids = order[:head].sort().values
        tensors["d2t"] = ids - torch.arange(head)
        tensors["t2d"] = torch.isin(torch.arange(vocabulary), ids)
    return tensors


def _random(shapes):
    """As in `write_tiny_model`, so that norms, biases and attention all matter."""
    generator = torch.Generator().manual_seed(2)
    return {
        name: torch.randn(shape, generator=generator)
        * (1.5 * shape[-1] ** -0.5 if len(shape) > 1 else 0.3)
        + ("norm" in name)
        for name, shape in shapes.items()
    }


def _save(folder, config, tensors):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
