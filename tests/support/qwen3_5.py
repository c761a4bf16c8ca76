"""A tiny Qwen3.5, written as the published checkpoints are, with its MTP layer."""

import json

import torch
from safetensors.torch import save_file

from baton.blocks import blocks_for
from engine.kernels.batch import Batch
from tests.support.models import END, write_tokenizer

HIDDEN = 128
# What a rank sums over at tp 2 is a multiple of 128, so that every weight format fits.
TEXT = {
    "model_type": "qwen3_5_text",
    "vocab_size": 258,
    "hidden_size": HIDDEN,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "attn_output_gate": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 4096,
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "eos_token_id": END,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
DENSE = TEXT | {"intermediate_size": 256}
MOE = TEXT | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def write_qwen3_5(folder, *, moe=False, whole=True, tied=False, dtype="float32", seed=0, **changes):
    """`whole` nests the text model beside a vision tower, of which one tensor is written."""
    text = (MOE if moe else DENSE) | {"tie_word_embeddings": tied} | changes
    config, prefix = text, "model.language_model" if whole else "model"
    shapes = {
        f"{prefix}.embed_tokens.weight": (text["vocab_size"], HIDDEN),
        f"{prefix}.norm.weight": (HIDDEN,),
    }
    for index, kind in enumerate(text["layer_types"]):
        shapes |= _within(f"{prefix}.layers.{index}", _layer(text, kind))
    if not tied:
        shapes["lm_head.weight"] = (text["vocab_size"], HIDDEN)
    if text["mtp_num_hidden_layers"]:
        shapes |= _within("mtp.layers.0", _layer(text, "full_attention"))
        shapes["mtp.fc.weight"] = (HIDDEN, 2 * HIDDEN)
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            shapes[f"mtp.{norm}.weight"] = (HIDDEN,)
    if whole:
        family = text["model_type"].removesuffix("_text")
        config = {"model_type": family, "text_config": text, "vision_config": VISION}
        shapes["model.visual.blocks.0.attn.proj.weight"] = (16, 16)

    generator = torch.Generator().manual_seed(seed)
    tensors = {name: _draw(name, shape, generator) for name, shape in shapes.items()}
    tensors = {name: values.to(getattr(torch, dtype)) for name, values in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = config | {"tie_word_embeddings": tied, "dtype": dtype}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


@torch.no_grad()
def log_probs(folder, tokens):
    """transformers' result, in float32."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([tokens])).logits[0].log_softmax(1)


def run_span(runner, tokens, start, end, *, settled=None, logits=True):
    """Runs a span of the sequence that has slot 1 and the first blocks."""
    batch = Batch.of([(tokens[start:end], start, range(1, 1 + blocks_for(end)))])
    batch.slots[0], batch.settled[0] = 1, end - 1 if settled is None else settled
    return runner.compute(batch, list(range(end - start)) if logits else [])


def _draw(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if name.endswith("A_log"):  # some heads remember hundreds of tokens, so a wrong state shows
        return torch.linspace(-6, 0, shape[0]) + 0.3 * noise
    if len(shape) == 1:
        return 0.3 * noise + name.endswith("linear_attn.norm.weight")
    return 1.5 * shape[-1] ** -0.5 * noise


def _within(module, shapes):
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def _layer(config, kind):
    shapes = {"input_layernorm.weight": (HIDDEN,), "post_attention_layernorm.weight": (HIDDEN,)}
    if kind == "linear_attention":
        shapes |= _within("linear_attn", _delta(config))
    else:
        shapes |= _within("self_attn", _attention(config))
    mlp = _moe(config) if "num_experts" in config else _mlp(config["intermediate_size"])
    return shapes | _within("mlp", mlp)


def _delta(config):
    heads, width = config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * width
    return {
        "in_proj_qkv.weight": (channels, HIDDEN),
        "in_proj_z.weight": (heads * width, HIDDEN),
        "in_proj_b.weight": (heads, HIDDEN),
        "in_proj_a.weight": (heads, HIDDEN),
        "conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (width,),
        "out_proj.weight": (HIDDEN, heads * width),
    }


def _attention(config):
    width = config["head_dim"]
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    return {
        "q_proj.weight": (2 * queries, HIDDEN),
        "k_proj.weight": (keys, HIDDEN),
        "v_proj.weight": (keys, HIDDEN),
        "o_proj.weight": (HIDDEN, queries),
        "q_norm.weight": (width,),
        "k_norm.weight": (width,),
    }


def _mlp(size):
    return {
        "gate_proj.weight": (size, HIDDEN),
        "up_proj.weight": (size, HIDDEN),
        "down_proj.weight": (HIDDEN, size),
    }


def _moe(config):
    count, size = config["num_experts"], config["moe_intermediate_size"]
    return _within("shared_expert", _mlp(config["shared_expert_intermediate_size"])) | {
        "gate.weight": (count, HIDDEN),
        "shared_expert_gate.weight": (1, HIDDEN),
        "experts.gate_up_proj": (count, 2 * size, HIDDEN),
        "experts.down_proj": (count, HIDDEN, size),
    }
