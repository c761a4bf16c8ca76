"""Tiny checkpoints of GLM-5 and DeepSeek-V3.2, each with its MTP layer.

Every width that `tp` 2 cuts is 256, and the others are multiples of 32, so any format fits.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.draft_oracles import _chain
from tests.support.guessing import GUESSES
from tests.support.models import write_tiny_model

TOP_K = 12
_SHAPE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 256,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    # With fewer heads, ReLU would often make scores tie at 0, and transformers breaks ties freely.
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": TOP_K,
}
_MTP_KINDS = {
    "indexer_types": "full",
    "mlp_layer_types": "sparse",
    "layer_types": "indexed_attention",
}


def write_glm(folder, kinds=("full", "shared", "full", "shared"), **changes):
    """As in GLM-5.2, some layers have no indexer, and reuse the last one's choice."""
    settings = {"num_hidden_layers": len(kinds), "indexer_types": [*kinds, "full"]}
    return _write(folder, "glm_moe_dsa", settings | changes)


def write_deepseek_v32(folder, **changes):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    rope = yarn | {"rope_theta": 10_000.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    settings = {"num_hidden_layers": 2, "n_group": 2, "topk_group": 1, "rope_parameters": rope}
    return _write(folder, "deepseek_v32", settings | changes)


def _write(folder, family, settings):
    """transformers saves a model with one more layer, which then becomes the MTP layer."""
    settings, layers = _SHAPE | settings, settings["num_hidden_layers"]
    write_tiny_model(folder, family, **settings | {"num_hidden_layers": layers + 1})
    config = json.loads((folder / "config.json").read_text())
    config |= {key: config[key][:layers] for key in _MTP_KINDS if key in config}
    config |= {"num_hidden_layers": layers, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))

    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    hidden, generator = config["hidden_size"], torch.Generator().manual_seed(2)
    own = {
        name: torch.randn(hidden, generator=generator) * 0.3 + 1
        for name in ("enorm", "hnorm", "shared_head.norm")
    }
    own["eh_proj"] = torch.randn(hidden, 2 * hidden, generator=generator) * hidden**-0.5
    own["embed_tokens"] = tensors["model.embed_tokens.weight"].clone()
    own["shared_head.head"] = tensors["lm_head.weight"].clone()
    tensors |= {f"model.layers.{layers}.{name}.weight": tensor for name, tensor in own.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@torch.no_grad()
def mtp_guesses(folder, tokens):
    """transformers has no MTP for these families, so this runs one more of its decoder layers."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.masking_utils import create_compression_mask

    config = json.loads((folder / "config.json").read_text())
    layers, files = config["num_hidden_layers"], map(load_file, folder.glob("*.safetensors"))
    tensors = {name: tensor for file in files for name, tensor in file.items()}
    config |= {key: [*config[key], kind] for key, kind in _MTP_KINDS.items() if key in config}
    longer = AutoConfig.for_model(**config | {"num_hidden_layers": layers + 1})
    oracle = AutoModelForCausalLM.from_pretrained(folder, config=longer)
    body, layer = oracle.model, oracle.model.layers.pop(layers)

    def norm(x, name):
        weight = tensors[f"model.layers.{layers}.{name}.weight"]
        return torch.rms_norm(x, weight.shape, weight, longer.rms_norm_eps)

    def forward(states, ids):
        x = torch.cat([norm(body.embed_tokens(ids), "enorm"), norm(states, "hnorm")], dim=2)
        x = x @ tensors[f"model.layers.{layers}.eh_proj.weight"].T
        rope = body.rotary_emb(x, torch.arange(ids.shape[1])[None])
        mask = create_compression_mask(longer, x, attention_mask=None, cache=None)
        out = layer(x, attention_mask=mask, position_embeddings=rope)
        return norm(out[0] if isinstance(out, tuple) else out, "shared_head.norm")

    states = body(torch.tensor([tokens[:-GUESSES]]), use_cache=False).last_hidden_state
    return oracle.lm_head(_chain(forward, states, tokens))
