"""Tiny models in the real checkpoint format, with one token for each byte."""

import json
import math

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTROL = ["<|start|>", "<|end|>"]
START, END = 256, 257
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MOE = {"moe_intermediate_size": 40, "num_experts_per_tok": 3}
DEEPSEEK = MOE | {
    "num_key_value_heads": 4,
    "head_dim": 8,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12,
    "v_head_dim": 10,
    "q_lora_rank": 24,
    "kv_lora_rank": 20,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
}
GRANITE = {
    "num_local_experts": 4,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}


def write_tokenizer(folder, template=TEMPLATE, more_control=()):
    """A token's id is its byte."""
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    plain = {ord(letter): letter for letter in alphabet if ord(letter) < 256}
    shifted = iter(sorted(letter for letter in alphabet if ord(letter) >= 256))
    vocabulary = {plain.get(byte) or next(shifted): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, decoders.ByteLevel()
    tokenizer.add_special_tokens([*CONTROL, *more_control])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": template, "eos_token": CONTROL[1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_tiny_model(folder, family="llama", seed=0, shard="1GB", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "vocab_size": 258,
        "hidden_size": 64,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 4096,
        "bos_token_id": START,
        "eos_token_id": END,
    }
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings | changes))
    # The usual initialisation has zero biases, unit norms and flat attention, which hide mistakes.
    generator = torch.Generator().manual_seed(seed)
    biases = [pair for pair in model.named_buffers() if pair[0].endswith("correction_bias")]
    for name, parameter in [*model.named_parameters(), *biases]:
        noise = torch.randn(parameter.shape, generator=generator)
        scale = 1.5 * parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.3
        parameter.data = noise * scale + ("norm" in name)
    model.save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder)
    return folder


class MetaWeights:
    """A fake checkpoint that records what a model reads, and returns tensors with no memory."""

    def __init__(self):
        self.weight_checksums, self.sizes, self.shapes, self.bytes_read = {}, {}, {}, 0

    def read(self, parts, shape, device, *, words):
        name, region = parts[0]
        dtype = words or (torch.float32 if "correction" in name else torch.bfloat16)
        for name, _ in parts:
            self.shapes[name], self.sizes[name] = list(shape), math.prod(shape) * dtype.itemsize
        rest = shape if region.matrix is None else shape[1:]
        cut = [len(range(size)[part]) for size, part in zip(rest, region.slices, strict=False)]
        tensor = torch.empty([len(parts), *cut, *rest[len(cut) :]], dtype=dtype, device="meta")
        self.bytes_read += tensor.nbytes
        return tensor

    def has(self, name):
        return True

    def expect(self, name, values):
        self.shapes[name], self.sizes[name] = [len(values)], 4 * len(values)

    def integers(self, name, count):
        self.shapes[name], self.sizes[name] = [count], 8 * count
        return (0,) * count
