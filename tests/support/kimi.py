"""A tiny Kimi K2.5: transformers' model as the oracle, and its weights in Moonshot's format."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import END, write_tokenizer

PLACEHOLDER = 258
YARN = {
    "factor": 64.0,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
TEXT = {
    "vocab_size": 515,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262_144,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "group_0": {"weights": {"num_bits": 4, "type": "int", "symmetric": True, "group_size": 32}}
    },
}
# transformers saves these three under names that the real checkpoint does not have.
RENAMED = {
    "language_model.model.blocks.": "language_model.model.layers.",
    "model.mm_projector.": "mm_projector.",
    "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
}
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|media_pad|>' }}{% endfor %}{% endif %}<|end|>"
    "{% endfor %}<|start|>"
)
# The shape of lightseekorg/kimi-k2.5-eagle3-mla, from its published training config.
FULL_DRAFT = {
    "architectures": ["Eagle3DeepseekV2ForCausalLM"],
    "model_type": "kimi_k2",
    "num_hidden_layers": 1,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "vocab_size": 163_840,
    "draft_vocab_size": 163_840,
    "num_attention_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 29, 57]},
}


def write_tiny_kimi(folder, **text):
    """Returns the oracle, whose experts hold exactly the dequantized values of the INT4 ones."""
    oracle = _random_oracle(TEXT | text)
    oracle.save_pretrained(folder)
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for saved, real in RENAMED.items():
            name = real + name.removeprefix(saved) if name.startswith(saved) else name
        tensors |= _packed(name, tensor) if ".experts." in name else {name: tensor.clone()}
    for path in folder.iterdir():
        path.unlink()
    _save_in_shards(folder, tensors)

    rope = {"rope_theta": 50_000.0, "rope_scaling": YARN | {"type": "yarn"}}
    config = {
        "model_type": "kimi_k25",
        "dtype": "float32",
        "eos_token_id": END,
        "media_placeholder_token_id": PLACEHOLDER,
        "text_config": TEXT | text | rope | {"model_type": "kimi_k2", "quantization_config": INT4},
        "vision_config": {f"vt_{key}": value for key, value in VISION.items()}
        | {"init_pos_emb_height": 8, "init_pos_emb_width": 8},
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, TEMPLATE, ["<|media_pad|>"])
    return oracle


@torch.no_grad()
def oracle_logits(oracle, tokens, images=()):
    inputs = {}
    if images:
        grids = [(1, image.height // 14, image.width // 14) for image in images]
        pixels = torch.cat([_patches(image) for image in images])
        inputs = {"pixel_values": pixels, "image_grid_thw": torch.tensor(grids)}
    return oracle(input_ids=torch.tensor([tokens]), **inputs).logits[0]


def _patches(image):
    pixels = torch.tensor(list(image.pixels)).view(image.height, image.width, 3).permute(2, 0, 1)
    corners = [(y, x) for y in range(0, image.height, 14) for x in range(0, image.width, 14)]
    return (torch.stack([pixels[:, y : y + 14, x : x + 14] for y, x in corners]) / 255 - 0.5) / 0.5


@torch.no_grad()
def _random_oracle(text):
    from transformers import Kimi_K25Config, Kimi_K25ForConditionalGeneration

    rope = YARN | {"rope_type": "yarn", "rope_theta": 50_000.0}
    config = Kimi_K25Config(
        text_config=text | {"model_type": "deepseek_v3", "rope_parameters": rope},
        vision_config=VISION | {"pos_emb_height": 8, "pos_emb_width": 8},
        projection_hidden_size=VISION["hidden_size"],
        image_token_id=PLACEHOLDER,
        tie_word_embeddings=False,
    )
    oracle = Kimi_K25ForConditionalGeneration(config).float().eval()
    # The usual initialisation hides a missing YaRN, swapped axes and an ignored MoE gate bias.
    generator = torch.Generator().manual_seed(0)
    for name, tensor in oracle.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if ".experts." in name:
            noise = _random_int4(tensor.shape, generator)
        elif tensor.ndim > 1:
            noise *= (tensor[0].numel() if tensor.ndim == 4 else tensor.shape[-1]) ** -0.5
        else:
            noise = noise * 0.1 + ("norm" in name and name.endswith("weight"))
        tensor.copy_(noise)
    return oracle


def _random_int4(shape, generator):
    """Each group begins with the level 1, so `_packed` can read its scale off."""
    levels = torch.randint(-8, 8, (*shape[:-1], shape[-1] // 32, 32), generator=generator)
    levels[..., 0] = 1
    scales = (torch.rand(levels.shape[:-1], generator=generator) + 0.5) / 4.6 / shape[-1] ** 0.5
    return (levels * scales.bfloat16().float()[..., None]).flatten(-2)


def _packed(name, weight):
    scales = weight[:, ::32]
    nibbles = (weight / scales.repeat_interleave(32, dim=1)).round().long() + 8
    words = (nibbles.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2)
    return {
        f"{name}_packed": words.int(),
        f"{name}_scale": scales.bfloat16(),
        f"{name}_shape": torch.tensor(weight.shape, dtype=torch.int32),
    }


def _save_in_shards(folder, tensors):
    files = {
        name: f"model-{1 + name.startswith('language_model'):05}-of-000002.safetensors"
        for name in tensors
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
